"""A store of format 1 opens whole, and is marked as format 2."""

import json
import multiprocessing
from pathlib import Path

import pytest
import redis
from sqlalchemy.orm import Session

from pseudocron import StoreError
from pseudocron.stores import open_store
from tests.support.sql import add, engine_for, keys

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
on_sqlite = pytest.mark.parametrize("address", ["sqlite"], indirect=True)


def marker(address, set_to=None):
    """Read the stored version, or set it, without going through a store."""
    if address.kind == "redis":
        with redis.Redis.from_url(address.url) as client:
            if set_to:
                client.set(f"{{{address.namespace}}}:format", set_to)
            return int(client.get(f"{{{address.namespace}}}:format"))
    if address.kind == "files":
        journal = Path(address.url.removeprefix("file://"), address.namespace, "journal")
        if set_to:
            journal.write_bytes(journal.read_bytes().replace(b'{"format":2,', b'{"format":%d,' % set_to))
        return json.loads(journal.read_bytes().splitlines()[0])["format"]
    table = f"{address.namespace}_records"
    with engine_for(address) as engine, engine.begin() as connection:
        if set_to:
            connection.exec_driver_sql(f"UPDATE {table} SET at = {set_to} WHERE lane = '!format'")
        return connection.exec_driver_sql(f"SELECT at FROM {table} WHERE lane = '!format'").scalar()


@pytest.fixture
def old_store(address, store):
    add(store, "a", "b")
    store.close()
    assert marker(address) == 2
    assert marker(address, set_to=1) == 1
    return store


def test_a_reader_is_refused_unless_it_knows_the_format(address, old_store):
    old_store.create = False
    with pytest.raises(StoreError, match="format version 1"):
        keys(old_store)
    old_store.read_older_format()
    assert keys(old_store) == {"a", "b"}
    assert marker(address) == 1


def test_the_first_read_raises_the_version(address, old_store):
    assert keys(old_store) == {"a", "b"}
    assert marker(address) == 2
    assert old_store.lanes("") == {"lane": 1}


def test_processes_that_raise_it_at_once_lose_nothing(address, old_store):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def work(key):
        start.wait()
        add(open_store(address.url, address.namespace), key)

    children = [context.Process(target=work, args=(key,)) for key in "cdef"]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert marker(address) == 2
    assert keys(old_store) == set("abcdef")


@on_sqlite
@pytest.mark.parametrize("commits", [True, False])
def test_a_session_raises_it_with_its_own_writes_and_blocks_no_read(address, old_store, commits):
    with engine_for(address) as engine, Session(engine) as session:
        with old_store.join(session) as view:
            add(view, "c")
        assert keys(old_store) == {"a", "b"}
        session.commit() if commits else session.rollback()
    assert marker(address) == (2 if commits else 1)
    add(old_store, "d")
    assert marker(address) == 2
