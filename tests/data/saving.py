"""Saving a store in its native shape, and putting it back, with no help from pseudocron.

`folder` is that of a format. Its name is the namespace of the saved stores.
"""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import redis
import sqlalchemy as sa

from tests.support.sql import engine_for

LOCAL = ("sqlite", "files")


def save(address, folder):
    stores = folder / "stores"
    stores.mkdir(exist_ok=True)
    if address.kind in LOCAL:
        if address.kind == "sqlite":
            with closing(sqlite3.connect(sa.make_url(address.url).database)) as connection:
                connection.execute("VACUUM")
        shutil.rmtree(stores / address.kind, ignore_errors=True)
        shutil.copytree(_home(address), stores / address.kind)
    elif address.kind == "redis":
        keys = {key.replace(address.namespace, folder.name): one for key, one in _keys(address).items()}
        (stores / "redis.json").write_text(json.dumps(keys, indent=1, sort_keys=True) + "\n")
    else:
        script = _script(address).replace(address.namespace, folder.name)
        (stores / f"{address.kind}.sql").write_text(script, encoding="utf-8")


def restore(folder, address):
    """Returns the address to open."""
    stores = folder / "stores"
    if address.kind in LOCAL:
        shutil.copytree(stores / address.kind, _home(address))
        return address._replace(namespace=folder.name)  # its own folder keeps it apart
    if address.kind == "redis":
        _restore_keys(json.loads((stores / "redis.json").read_text()), folder.name, address)
    else:
        script = (stores / f"{address.kind}.sql").read_text(encoding="utf-8")
        _run_script(script.replace(f"{folder.name}_", f"{address.namespace}_"), address)
    return address


def contents(address):
    """All that a store holds, to tell whether it has changed."""
    if address.kind == "redis":
        return _keys(address)
    if address.kind == "files":
        return {path: path.read_bytes() for path in _home(address).rglob("*") if path.is_file()}
    with engine_for(address) as engine, engine.connect() as connection:
        return sorted(connection.exec_driver_sql(f"SELECT * FROM {address.namespace}_records"))


def _home(address):
    if address.kind == "sqlite":
        return Path(sa.make_url(address.url).database).parent
    return Path(address.url.removeprefix("file://"))


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


def _script(address):
    table = f"{address.namespace}_records"
    if address.kind == "postgres":
        text = _output("pg_dump", "--inserts", "--no-owner", "--no-acl", "--table", table, address.url)
        text, noise = text.replace(f"public.{table}", table), ("--", "\\", "SET ", "SELECT pg_catalog")
    else:
        url = sa.make_url(address.url)
        login = [f"--host={url.host}", f"--port={url.port or 3306}", f"--user={url.username}"]
        options = ["--compact", "--skip-extended-insert", f"--password={url.password or ''}"]
        text = _output("mysqldump", *login, *options, url.database, table)
        noise = ("/*", "SET ", "set ", "commit", "COMMIT")
    return "".join(f"{line}\n" for line in text.split("\n") if line and not line.startswith(noise))


def _run_script(script, address):
    with engine_for(address) as engine, engine.begin() as connection:
        for statement in script.removesuffix(";\n").split(";\n"):
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _keys(address):
    with redis.Redis.from_url(address.url, decode_responses=True) as client:
        read = {
            "string": client.get,
            "hash": client.hgetall,
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        kinds = {key: client.type(key) for key in client.scan_iter(f"*{address.namespace}*", count=5000)}
        return {key: {"type": kind, "value": read[kind](key)} for key, kind in kinds.items()}


def _restore_keys(keys, namespace, address):
    with redis.Redis.from_url(address.url) as client:
        write = {
            "string": client.set,
            "hash": lambda key, fields: client.hset(key, mapping=fields),
            "zset": client.zadd,
        }
        for key, saved in keys.items():
            write[saved["type"]](key.replace(namespace, address.namespace, 1), saved["value"])
