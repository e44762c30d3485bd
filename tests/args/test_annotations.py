"""Annotations are resolved as Python resolves them, on each version that has their syntax."""

import sys
import types

import pytest

from pseudocron import run_due

HEAD = """
import collections, typing
from dataclasses import dataclass
from typing import *
import typing_extensions
from pseudocron import current_job, task
if TYPE_CHECKING:
    import hidden
    from hidden import Hidden
T = TypeVar("T")
Pair = tuple[int, int]
"""

# The Python that it needs, the classes, the annotation, and the value.
CASES = {
    "a generic base": (
        11,
        "@dataclass\nclass Box(Generic[T]): it: T\n"
        "@dataclass\nclass Two(Box[Pair], Generic[T]): other: T\n"
        "class Last(Two[set[int]]): pass",
        "Last",
        "Last((1, 2), {3})",
    ),
    "a generic TypedDict as a base": (
        11,
        "class Box(TypedDict, Generic[T]): it: T\nclass Row(Box[Pair]): pass",
        "Row",
        "{'it': (1, 2)}",
    ),
    "qualifiers": (
        11,
        "class Row(typing_extensions.TypedDict):\n"
        " it: typing_extensions.ReadOnly[Pair]\n"
        " note: Annotated[NotRequired[str], '']",
        "Row",
        "{'it': (1, 2)}",
    ),
    "an alias in the class": (11, "@dataclass\nclass Box:\n Own = set[int]\n it: Own", "Box", "Box({1})"),
    "Self": (11, "@dataclass\nclass Tree: below: list[Self]", "Tree", "Tree([Tree([])])"),
    "an OrderedDict": (11, "", "collections.OrderedDict[int, Pair]", "collections.OrderedDict({1: (1, 2)})"),
    "type parameters": (12, "@dataclass\nclass Box[Pair]: it: Pair", "Box[set[int]]", "Box({1})"),
    "a type statement": (12, "type Tree[U] = tuple[U, list[Tree[U]]]", "Tree[bytes]", "(b'a', [(b'b', [])])"),
    "a type statement with a hidden name": (12, "type Ids = Hidden[int]", "Ids", "[1]"),
    "a parameter's default": (13, "@dataclass\nclass Box[U = Pair]: it: U", "Box", "Box((1, 2))"),
}
# These need annotations that are evaluated late.
LATE_CASES = {
    "hidden names": (11, "", "tuple[Hidden[int], hidden.Name | None, Pair]", "([1], 2, (3, 4))"),
    "a field with a hidden name": (
        11,
        "@dataclass\nclass Box:\n ids: Hidden\n it: Pair",
        "Box",
        "Box(1, (1, 2))",
    ),
    "a class further down": (11, "", "list[Later]", "[Later((1, 2))]"),
}


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"], ids=["plain", "strings"])
@pytest.mark.parametrize("case", [*CASES, *LATE_CASES])
def test_a_value_arrives_as_its_annotation_says(local_cron, monkeypatch, future, case):
    minor, classes, annotation, value = (CASES | LATE_CASES)[case]
    if sys.version_info < (3, 14 if case in LATE_CASES and not future else minor):
        pytest.skip("needs a newer Python, on which .ci/newest-python runs it")
    source = f"""{future}{HEAD}{classes}
def echo(value) -> {annotation}:
    return value
@task
def work(value: {annotation}) -> {annotation}:
    received.append(value)
    return current_job().step("echo", echo, value)
@dataclass
class Later: it: Pair
received, given = [], {value}
"""
    module = types.ModuleType("annotated")
    monkeypatch.setitem(sys.modules, "annotated", module)
    exec(source, vars(module))
    job = module.work.enqueue(module.given)
    run_due()
    assert repr([*module.received, job.refresh().result]) == repr([module.given] * 2)
