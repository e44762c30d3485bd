import csv
import io
import random
from datetime import UTC, datetime, timedelta

import pytest

from pseudocron.monitor.display import (
    MASK,
    duration_words,
    for_csv,
    for_terminal,
    mask,
    mask_text,
    span_words,
    time_words,
)


@pytest.mark.parametrize(
    "key",
    ["password", "newPassword", "api_key", "X-Api-Key", "APIKEY", "access_token", "client_secret", "pin"],
)
def test_a_secret_is_masked_by_its_key_at_any_depth(key):
    assert mask([{"outer": {key: {"any": 1}}}]) == [{"outer": {key: MASK}}]


@pytest.mark.parametrize("key", ["author", "shipping", "max_tokens", "key", "passenger", "design", "to"])
def test_an_ordinary_key_is_not(key):
    assert mask({key: "Basic information"}) == {key: "Basic information"}


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("postgresql://ada:", "s3c@ret", "@db/shop"),
        ("redis://:", "s3cret", "@cache"),
        ("Authorization: Bearer ", "abc.DEF-123456", " failed"),
        ("https://example.com/reset?user=1&token=", "abc123", "&next=/"),
        ("KeyError in {'password': ", "'two words'", ", 'n': 1}"),
        ("got ", "eyJ" + "a" * 10 + "." + "b" * 10 + ".ccc", " back"),
        ("", "sk_live_" + "x" * 24, ""),
        ("key ", "-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----", "!"),
    ],
)
def test_a_secret_is_masked_by_its_shape(before, secret, after):
    assert mask_text(before + secret + after) == before + MASK + after


def test_spans_and_times_in_words():
    spans = {0.0124: "12 ms", 0.9999: "1 second", 59.6: "1 minute", 3725: "1 hour 2 minutes", 86_460: "1 day"}
    assert {seconds: span_words(seconds) for seconds in spans} == spans
    now = datetime(2030, 1, 1, tzinfo=UTC)
    words = [time_words(now + timedelta(seconds=seconds), now) for seconds in (-120, 0.2, 7200)]
    assert words == ["2 minutes ago", "now", "in 2 hours"]


def test_any_text_stays_text():
    dice = random.Random(1)
    for _ in range(500):
        text = "".join(dice.choices('=+-@ \t\r\n\x1b\x9b\x07\u202e\ud800",aé日', k=dice.randrange(8)))
        assert for_terminal(text).isprintable()
        sheet = io.StringIO()
        csv.writer(sheet).writerow([for_csv(text), for_csv(-1)])
        ((cell, number),) = csv.reader(io.StringIO(sheet.getvalue()))
        assert not cell.lstrip().startswith(("=", "+", "-", "@"))
        assert cell.replace("\n", "").isprintable()
        assert number == "-1"
    assert for_terminal("é日本 \x1b[2J") == "é日本 \\x1b[2J"


@pytest.mark.parametrize(
    "value", ["Authorization: Token hunter2hunter2", "password = 'hunter2'", [["Authorization", "hunter2"]]]
)
def test_secrets_in_headers_and_assignments_are_masked(value):
    assert "hunter2" not in str(mask(value))


def test_a_measured_time_keeps_its_tenths_under_a_minute():
    spans = {0.25: "250 ms", 1.02: "1 second", 1.6: "1.6 seconds", 59.9: "59.9 seconds", 59.96: "1 minute"}
    assert {seconds: duration_words(seconds) for seconds in spans} == spans
