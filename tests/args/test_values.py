"""Plain values, as they are stored and read back."""

import enum
import json
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.utils.datastructures import MultiValueDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markupsafe import Markup
from werkzeug.datastructures import CombinedMultiDict, ImmutableMultiDict, MultiDict

from pseudocron.args.values import MAX_BYTES, MAX_DEPTH, decode, encode, fingerprint
from pseudocron.model.errors import InvalidInput

BERLIN = ZoneInfo("Europe/Berlin")
Colour = enum.StrEnum("Colour", "RED")
Level = enum.IntEnum("Level", "LOW")

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.sampled_from(["dict", "date", "$pseudocron"])
    | st.dates()
    | st.datetimes(timezones=st.sampled_from([UTC, BERLIN, timezone(timedelta(hours=-3.5))]))
    | st.uuids()
    | st.decimals(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("$pseudocron") | st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(values)
def test_values_come_back_as_they_went_in(value):
    text = encode(value)
    assert repr(decode(text)) == repr(value)
    assert "\0" not in text
    assert fingerprint(decode(text)) == fingerprint(value)


@pytest.mark.parametrize(
    "value",
    [
        [2**63, -(2**63) - 1, 2**64, 10**4000],
        datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN),
        Decimal("1.500"),
        {"$pseudocron": ["date", "2027-01-01"]},
        {"$pseudocron": ["dict", {"$pseudocron": date(2027, 1, 1)}], "other": UUID(int=1)},
    ],
    ids=["big integers", "fold", "trailing zeros", "a tag's twin", "nested twins"],
)
def test_awkward_values_survive(value):
    assert repr(decode(encode(value))) == repr(value)


def test_json_values_stay_plain_json():
    point = namedtuple("point", "x y")(1, 2)
    value = OrderedDict([(Markup("html"), Markup("<b>")), ("point", point), ("none", None)])
    assert json.loads(encode(value)) == {"html": "<b>", "point": [1, 2], "none": None}


def test_an_enum_that_is_a_str_or_an_int_is_stored_as_one():
    assert repr(decode(encode({Colour.RED: [Colour.RED, Level.LOW]}))) == "{'red': ['red', 1]}"


def test_a_zone_that_this_host_lacks_keeps_the_instant():
    moment = datetime(2027, 7, 1, 12, tzinfo=BERLIN)
    assert decode(encode(moment).replace("Europe/Berlin", "Europe/Atlantis")) == moment


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"secret", "type bytes"),
        ({"secret"}, "type set"),
        (time(9), "type time"),
        (enum.Enum("Size", "SMALL").SMALL, "enum"),
        (datetime(2027, 1, 1), "naive"),
        (float("nan"), "NaN"),
        (float("-inf"), "infinity"),
        (Decimal("sNaN"), "NaN"),
        ({1: "secret"}, "key of type int"),
        ({Level.LOW: "secret"}, "key of type Level"),
        (["secret\ud800"], "surrogate"),
        ({"secret\ud800": 1}, "surrogate"),
        ([10**5000], "digits"),
    ],
)
def test_a_refusal_gives_the_cause_and_the_path_but_not_the_value(bad, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        encode({"user": ["secret", 1, bad]}, "result")
    assert str(caught.value).startswith('result["user"][2]')
    assert "secret" not in str(caught.value)


def test_a_cycle_is_named():
    value = {"rows": []}
    value["rows"].append(value)
    with pytest.raises(InvalidInput, match=r'args\["rows"\]\[0\] .* cycle'):
        encode(value)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"$pseudocron": inner}])
def test_the_depth_limit_is_exact(wrap):
    value = date(2027, 1, 1)
    for _ in range(MAX_DEPTH):
        value = wrap(value)
    assert decode(encode(value)) == value
    with pytest.raises(InvalidInput, match="deeper than 100"):
        encode(wrap(value))


@pytest.mark.parametrize(("letter", "size"), [("x", 1), ("é", 2), ("\n", 2)])
def test_the_size_limit_is_exact_and_counts_bytes(letter, size):
    text = letter * ((MAX_BYTES - 4) // size)
    assert len(encode([text]).encode()) == MAX_BYTES
    with pytest.raises(InvalidInput, match="over 1 MB"):
        encode([text + "x"])


@pytest.mark.parametrize("leaf", [[], "x" * 100_000, 10**4000], ids=["empty", "text", "integer"])
def test_shared_parts_cannot_blow_up(leaf):
    value = leaf
    for _ in range(20):
        value = [value] * 1000
    with pytest.raises(InvalidInput, match="over 1 MB"):
        encode(value)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": (2,)}, {"b": [2], "a": 1}),
        (Markup("a"), "a"),
        (0.0, -0.0),
        (Decimal("1.5"), Decimal("1.50")),
        (Decimal("0.0"), Decimal("-0")),
        (datetime(2027, 1, 1, 1, tzinfo=BERLIN), datetime(2027, 1, 1, tzinfo=UTC)),
    ],
)
def test_equal_values_share_a_fingerprint(one, other):
    assert fingerprint(one) == fingerprint(other)
    assert len(bytes.fromhex(fingerprint(one))) == 16


def test_other_values_or_types_do_not():
    distinct = [1, "1", True, 1.0, Decimal(1), [1], ["decimal", "1"], None, [], {}, "", [1, 2], [2, 1]]
    distinct += [date(2027, 1, 1), "2027-01-01", {"$pseudocron": ["date", "2027-01-01"]}]
    distinct += [Decimal(10**40), Decimal(10**40 + 1)]
    assert len(set(map(fingerprint, distinct))) == len(distinct)


FIELDS = [("to", "ann"), ("subject", "hi"), ("to", "bob")]


def django_form(pairs):
    form = MultiValueDict()  # QueryDict's base, which needs no settings
    for key, value in pairs:
        form.appendlist(key, value)
    return form


@pytest.mark.parametrize(
    "form",
    [
        MultiDict,
        ImmutableMultiDict,
        lambda pairs: CombinedMultiDict([MultiDict(pairs[:1]), MultiDict(pairs[1:])]),
        django_form,
    ],
)
def test_a_forms_repeated_field_is_a_list_and_any_other_is_its_value(form):
    expected = {"to": ["ann", "bob"], "subject": "hi"}
    assert decode(encode(form(FIELDS))) == expected
    assert decode(encode([{"form": form(FIELDS)}])) == [{"form": expected}]
    assert decode(encode(form(FIELDS[:2]))) == {"to": "ann", "subject": "hi"}
    assert fingerprint(form(FIELDS)) != fingerprint(form(FIELDS[:2]))


def test_a_dict_that_makes_up_attributes_is_not_taken_for_a_form():
    class Attributes(dict):
        def __getattr__(self, name):
            return self.get(name, Attributes())

    assert decode(encode(Attributes(to=["ann"]))) == {"to": ["ann"]}
