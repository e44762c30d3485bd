"""Everything that a user can reach from an editor has a docstring."""

import ast
import inspect
import itertools

import pytest

import pseudocron
from pseudocron.api.task import TaskOptions
from pseudocron.dashboard import DashboardUser
from pseudocron.jobs.job import Progress, WaitingFor
from pseudocron.jobs.options import JobOptions
from pseudocron.jobs.search import Page
from pseudocron.model.policy import PolicyOptions
from pseudocron.site.settings import SettingsKeywords
from pseudocron.testing import Clock, Harness
from pseudocron.wordpress.locks import HeldLock

OPTIONS = [JobOptions, PolicyOptions, SettingsKeywords, TaskOptions]
RETURNED = [HeldLock, Page, Progress, WaitingFor]
PUBLIC = {name: getattr(pseudocron, name) for name in pseudocron.__all__} | {
    one.__name__: one for one in [*OPTIONS, *RETURNED, Clock, DashboardUser, Harness]
}
CLASSES = [one for one in PUBLIC.values() if isinstance(one, type)]


def definition_of(kind):
    [definition] = ast.parse(inspect.getsource(kind)).body
    return definition


def has_docstring(value):
    if isinstance(value, type):  # a NamedTuple or a dataclass makes up a `__doc__`
        return bool(ast.get_docstring(definition_of(value)))
    return bool(value.__doc__) and value.__doc__ != type(value).__doc__


def test_every_public_name_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not has_docstring(value)] == []


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_public_method_and_property_has_a_docstring(kind):
    members = {
        name: getattr(kind, name)
        for base in kind.__mro__
        if base.__module__.startswith("pseudocron")
        for name in vars(base)
        if not name.startswith("_")
    }
    code = {name: one for name, one in members.items() if inspect.isroutine(one) or isinstance(one, property)}
    assert [name for name, one in code.items() if not has_docstring(one)] == []


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_option_and_field_is_followed_by_a_docstring(kind):
    """Python drops these strings, and editors read them from the source."""
    missing = [
        field.target.id
        for field, following in itertools.pairwise([*definition_of(kind).body, None])
        if isinstance(field, ast.AnnAssign)
        and not field.target.id.startswith("_")
        and not (isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant))
    ]
    assert missing == []
