import os
import traceback
from dataclasses import fields
from datetime import date, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import create_engine

from pseudocron import PseudoCron, SettingsError
from pseudocron.site.settings import ScheduleEntry, Settings, SettingsKeywords, load_settings

FILE = """\
threads = 8

[[schedules]]
hook = "digest"
when = "0 9 * * 1-5"
tz = "Europe/Berlin"
args = ["Zoë", 2027-01-01]

[[schedules]]
name = "again"
hook = "digest"
when = 90
"""
ENTRY = '[[schedules]]\nhook = "h"\n'
PASSWORD = "hunter2"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PSEUDOCRON_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def from_file(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "pseudocron.toml").write_bytes(text.encode(encoding))
        return load_settings({}, {}, [tmp_path])

    return load


def test_defaults(tmp_path):
    assert load_settings({}, {"SECRET_KEY": "x"}, [tmp_path]) == Settings()


def test_each_source_beats_the_next(tmp_path, monkeypatch):
    (tmp_path / "pseudocron.toml").write_text("threads = 1\nrunners = 1\nlock_ttl = 1\nhistory_count = 1")
    for name, value in {"THREADS": "2", "RUNNERS": "2", "LOCK_TTL": "2", "HISTORY_COUNT": ""}.items():
        monkeypatch.setenv(f"PSEUDOCRON_{name}", value)
    config = {"PSEUDOCRON_THREADS": 3, "PSEUDOCRON_RUNNERS": 3, "PSEUDOCRON_LOCK_TTL": None}
    found = load_settings({"threads": 4, "runners": None}, config, [tmp_path])
    assert (found.threads, found.runners, found.lock_ttl, found.history_count) == (4, 3, 2, 1)


def test_only_the_first_file_or_the_named_one_is_read(tmp_path):
    folders = [tmp_path / name for name in ("none", "first", "second")]
    for folder, text in zip(folders[1:], ["threads = 7", "runners = 7"], strict=True):
        folder.mkdir()
        (folder / "pseudocron.toml").write_text(text)
    first, second = (folder / "pseudocron.toml" for folder in folders[1:])
    assert load_settings({}, {}, folders) == Settings(threads=7, config_file=first)
    assert load_settings({"config_file": second}, {}, folders) == Settings(runners=7, config_file=second)
    with pytest.raises(SettingsError, match=r"missing\.toml cannot be read"):
        load_settings({"config_file": str(tmp_path / "missing.toml")}, {}, folders)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("timer", "False", False),
        ("produce_only", "1", True),
        ("threads", " 8\r", 8),
        ("lock_ttl", "2.5", 2.5),
        ("history_age", "0", 0),
        ("queues", "mail, default,", ("mail", "default")),
        ("trigger", "Inline", "inline"),
        ("timezone", "Asia/Tokyo", "Asia/Tokyo"),
        ("store", "redis://localhost\n", "redis://localhost"),
        ("loopback_url", "http://[::1]:8000/shop", "http://[::1]:8000/shop"),
    ],
)
def test_text_from_the_environment(monkeypatch, name, text, expected):
    monkeypatch.setenv(f"PSEUDOCRON_{name.upper()}", text)
    assert getattr(load_settings({}, {}, []), name) == expected


def test_objects_as_keywords():
    same = {"store": create_engine("sqlite://"), "clock": float, "dashboard_auth": bool}
    others = {"lock_ttl": timedelta(minutes=1), "timezone": ZoneInfo("Asia/Tokyo"), "queues": ["a,b"]}
    expected = Settings(test_store=same["store"], **same, lock_ttl=60, timezone="Asia/Tokyo", queues=("a,b",))
    assert load_settings(same | others, {}, []) == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("thread", None, "unknown. Did you mean 'threads'"),
        ("threads", 0, "from 1 to"),
        ("threads", True, "not bool"),
        ("threads", "four", "whole number"),
        ("timer", "maybe", "true or false"),
        ("lock_ttl", 0, "positive"),
        ("lock_ttl", "30s", "number of seconds"),
        ("lock_ttl", "nan", "NaN"),
        ("trigger", "threads", "Did you mean 'thread'"),
        ("namespace", "My Site", "lower-case"),
        ("namespace", "x" * 41, "too long"),
        ("timezone", "Mars/Base", "unknown time zone"),
        ("queues", [], "at least one"),
        ("queues", [1], "not int"),
        ("store", Path("jobs.db"), "URL"),
        ("broker", "redis://localhost", "amqp://"),
        ("broker_queue", "é" * 200, "255 bytes"),
        ("base_url", "example.com", "http://"),
        ("loopback_url", "http://localhost:99999", "http://"),
        ("dashboard_auth", True, "function"),
        ("schedules", [], r"\[\[schedules\]\]"),
    ],
)
def test_bad_keywords(name, value, cause):
    with pytest.raises(SettingsError, match=f"'{name}' in the keyword arguments.*{cause}"):
        load_settings({name: value}, {}, [])


def test_the_typed_keywords_are_the_settings_that_can_be_keywords():
    # Schedules come only from the file, and `app=` is PseudoCron's first parameter.
    assert SettingsKeywords.__optional_keys__ == {one.name for one in fields(Settings)} - {"schedules", "app"}
    assert not SettingsKeywords.__required_keys__
    assert PseudoCron(**dict.fromkeys(SettingsKeywords.__optional_keys__)).runtime.settings == Settings()


def test_errors_name_the_source(monkeypatch):
    with pytest.raises(SettingsError, match="Flask's config is unknown\\. Did you mean 'PSEUDOCRON_STORE'"):
        load_settings({}, {"PSEUDOCRON_STOR": "x"}, [])
    with pytest.raises(SettingsError, match="only come from a keyword"):
        load_settings({}, {"PSEUDOCRON_CLOCK": float}, [])
    monkeypatch.setenv("PSEUDOCRON_THREADS", "many")
    with pytest.raises(SettingsError, match="'PSEUDOCRON_THREADS' in the environment"):
        load_settings({}, {}, [])


def test_unknown_names_in_the_environment_are_only_logged(monkeypatch, caplog):
    monkeypatch.setenv("PSEUDOCRON_STOR", f"redis://:{PASSWORD}@localhost")
    monkeypatch.setenv("PSEUDOCRON_APP", "app:app")
    assert load_settings({}, {"PSEUDOCRON_APP": "app:app"}, []) == Settings(app="app:app")
    [message] = caplog.messages
    assert "Did you mean 'PSEUDOCRON_STORE'" in message
    assert PASSWORD not in message


def test_passwords_stay_out_of_repr_and_errors(from_file):
    schemes = {"store": "redis", "broker": "amqp", "base_url": "https", "loopback_url": "http"}
    urls = {name: f"{scheme}://ada:{PASSWORD}@localhost" for name, scheme in schemes.items()}
    assert PASSWORD not in repr(load_settings(urls, {}, []))
    for text in (f'broker = "amqp://ada:{PASSWORD}/x@host"', f"store = redis://:{PASSWORD}@host"):
        with pytest.raises(SettingsError) as caught:
            from_file(text)
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_file_as_editors_save_it(from_file, encoding, newline):
    found = from_file(FILE.replace("\n", newline), encoding)
    assert found.threads == 8
    assert found.schedules == (
        ScheduleEntry("digest", "0 9 * * 1-5", "Europe/Berlin", ("Zoë", date(2027, 1, 1)), "digest"),
        ScheduleEntry("digest", 90, None, (), "again"),
    )


@pytest.mark.parametrize(("text", "encoding"), [(FILE, "utf-16"), (FILE, "cp1252"), (ENTRY, "utf-16-le")])
def test_other_encodings_are_named_as_the_cause(from_file, text, encoding):
    with pytest.raises(SettingsError, match="again with the encoding UTF-8"):
        from_file(text, encoding)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("namespace = \u201cshop\u201d", "line 1.*LEFT DOUBLE QUOTATION MARK"),
        ('namespace = "shop\u201d\n', "RIGHT DOUBLE QUOTATION MARK"),
        ("threads\u00a0= 1", "NO-BREAK SPACE"),
        ('store = "sqlite:///C:\\data\\jobs.db"', "single quotes"),
        ("```toml\nthreads = 1\n```", "Markdown fence"),
        ("timer = False", "lower case"),
        ("[pseudocron]\nthreads = 1", "top level"),
        ('dashboard_auth = "app:check"', "only come from"),
        ('[schedules]\nhook = "h"', "double brackets"),
        (ENTRY, "entry 1: The key 'when' is missing"),
        (ENTRY + "wen = 5", "Did you mean 'when'"),
        (ENTRY + "when = 5\nthreads = 2", "above the first"),
        (ENTRY + "when = 0", "when must be positive"),
        (ENTRY + "when = 09:00:00", "when must be seconds"),
        (ENTRY + 'when = "0 25 * * *"', "hour"),
        (ENTRY + 'when = 5\ntz = "Mars/Base"', "tz names an unknown"),
        (ENTRY + 'when = 5\nargs = "x"', "array"),
        (ENTRY + "when = 5\nargs = [2027-01-01T09:00:00]", r"args\[0\] is a naive"),
        ((ENTRY + "when = 5\n") * 2, "entry 2: .* also named 'h'"),
    ],
)
def test_bad_files(from_file, text, cause):
    with pytest.raises(SettingsError, match=rf"pseudocron\.toml.*{cause}"):
        from_file(text)


def test_the_reference_lists_every_setting_and_its_example_loads(from_file):
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
    assert [field.name for field in fields(Settings) if f"| `{field.name}` |" not in page] == []
    assert len(from_file(page.split("```toml")[1].split("```")[0]).schedules) == 2
