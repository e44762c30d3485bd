"""PostgreSQL's statements, with its row-level security and its use behind a pooler.

A queue's statistics are always out of date, so these statements leave the planner no bad plan to choose.
Batches travel as one JSON value, and are never joined to the table.
"""

import selectors
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from typing import Any, ClassVar

from pseudocron.model.errors import StoreError
from pseudocron.model.record import Record
from pseudocron.stores.locks import lock_wait
from pseudocron.stores.protocol import Risk
from pseudocron.stores.sql.dialect import (
    CONNECT_SECONDS,
    LOCK_SECONDS,
    REPLY_SECONDS,
    Cursor,
    Page,
    ServerDialect,
    fits_one_statement,
    one_row,
    psycopg_blocks_greenlets,
    to_json,
)

_NO_TRANSACTION = 0  # libpq's status outside a transaction

# The most for `_SmallWrite`. With more, locking each record first costs more than the saved round trips.
MOST_RECORDS = 32

_SMALL_WRITE = """
    WITH locked AS (
        SELECT FROM {table} WHERE key = ANY(ARRAY(SELECT jsonb_object_keys(%(revs)s::jsonb)))
        AND rev = (%(revs)s::jsonb->key)::bigint
        AND (SELECT set_config('lock_timeout', %(wait)s, true)) IS NOT NULL ORDER BY key FOR UPDATE
    ), checked AS (
        SELECT count(*) = %(expected)s::bigint AND NOT EXISTS (
            SELECT FROM {table} WHERE key = ANY(ARRAY(SELECT jsonb_object_keys(%(creates)s::jsonb)))
        ) AS ok FROM locked
    ), updated AS (
        UPDATE {table} SET rev = %(rev)s::bigint, lane = %(updates)s::jsonb->key->>0,
            at = (%(updates)s::jsonb->key->1)::bigint, body = %(updates)s::jsonb->key->>2
        WHERE (SELECT ok FROM checked) AND key = ANY(ARRAY(SELECT jsonb_object_keys(%(updates)s::jsonb)))
    ), deleted AS (
        DELETE FROM {table}
        WHERE (SELECT ok FROM checked)
        AND key = ANY(ARRAY(SELECT jsonb_array_elements_text(%(deletes)s::jsonb)))
    ), created AS (
        INSERT INTO {table} (key, lane, at, body, payload, rev)
        SELECT key, value->>0, (value->1)::bigint, value->>2, value->>3, %(rev)s::bigint
        FROM jsonb_each(%(creates)s::jsonb) WHERE (SELECT ok FROM checked)
    ) SELECT ok FROM checked"""

SETTINGS = {
    "statement_timeout": f"{LOCK_SECONDS}s",
    # Before version 13, statement_timeout does not apply to the rest of the message that sets it.
    "lock_timeout": f"{LOCK_SECONDS}s",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}
SESSION_SETTINGS = {
    "default_transaction_isolation": "read committed",
    "plan_cache_mode": "force_generic_plan",
}
UNIQUE_VIOLATION = "23505"
NAMES = "ARRAY(SELECT jsonb_array_elements_text(%({})s::jsonb))"
LANES, KEYS = NAMES.format("lanes"), NAMES.format("keys")
# A limit that the planner cannot see makes it choose the index's order over a sort.
LIMIT = "LIMIT (SELECT %({})s::bigint)"


class Postgres(ServerDialect):
    name = "postgresql"
    driver, extra = "psycopg", "postgres"
    connect_defaults: ClassVar[dict[str, Any]] = {
        "connect_timeout": CONNECT_SECONDS,
        "client_encoding": "utf8",
        "fallback_application_name": "pseudocron",
        "keepalives_idle": 10,
        "keepalives_interval": 2,
        "keepalives_count": 3,
        "tcp_user_timeout": REPLY_SECONDS * 1000,
    }
    read_clock = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        # Not to_regclass, whose cache does not notice a table that was made while we waited for the lock.
        self.find_table = (
            f"SELECT 1 FROM pg_class WHERE relname = '{self.table_name}' AND pg_table_is_visible(oid)"
        )
        self.read_identity = f"""SELECT current_database(), to_regclass('{self.table}')::oid,
            extract(epoch FROM pg_postmaster_start_time())::text"""
        self._small_write = _SmallWrite(self.table)
        self._insert = f"INSERT INTO {self.table} (key, lane, at, body, payload, rev)"
        self._insert_one = (
            f"{self._insert} VALUES (%s, %s, %s::bigint, %s, %s, %s::bigint) ON CONFLICT DO NOTHING"
        )

    def begin(self) -> str:
        # The first limit frees the rows of a process that is frozen in mid-write.
        return (
            f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS}s'; "
            f"SET LOCAL lock_timeout = '{_lock_timeout()}'"
        )

    def set_up(self, connection: Any) -> Cursor:
        connection.rollback()
        connection.autocommit = True
        if hasattr(connection, "prepare_threshold"):  # psycopg 3
            connection.prepare_threshold = None
            _limit_waits(connection)
        cursor = connection.cursor()
        # A pooler makes up the process id that it announces. Behind one, the next transaction may get
        # another session, so we leave no settings and no prepared statements in this one.
        if one_row(cursor, "SELECT pg_backend_pid()")[0] != connection.info.backend_pid:
            return PooledCursor(connection, SETTINGS)
        cursor.execute(
            "; ".join(f"SET {name} = '{to}'" for name, to in (SETTINGS | SESSION_SETTINGS).items())
        )
        if hasattr(connection, "prepare_threshold"):
            connection.prepare_threshold = 1
        return cursor

    def get(self, cursor: Cursor, keys: Sequence[str], payloads: bool) -> list[Record]:
        statement = f"SELECT {_columns(True, payloads)} FROM {self.table} WHERE key = ANY({KEYS})"
        return _records(cursor, statement, {"keys": to_json(keys)})

    def lanes(self, cursor: Cursor, prefix: str) -> dict[str, int]:
        first = f"SELECT lane, at FROM {self.table} WHERE at >= 0 AND lane {{}} ORDER BY lane, at LIMIT 1"
        statement = f"""
            WITH RECURSIVE found AS (
                ({first.format(">= %(prefix)s")})
                UNION ALL
                SELECT next.* FROM found, LATERAL ({first.format("> found.lane")}) AS next
                WHERE starts_with(found.lane, %(prefix)s)
            ) SELECT lane, at FROM found"""
        cursor.execute(statement, {"prefix": prefix})
        return dict(cursor.fetchall())

    def read_shares(self, cursor: Cursor, page: Page, share: int, due: int, whole: bool) -> list[Record]:
        # Each end of the range gets one bound: PostgreSQL does not pick the tighter of two.
        if not page.after:
            within = "at <= %(due)s::bigint"
        elif page.newest:
            within = "(at, key) < (%(at)s::bigint, %(key)s)"
        else:
            within = "(at, key) > (%(at)s::bigint, %(key)s) AND at <= %(due)s::bigint"
        order = "ORDER BY at DESC, key DESC" if page.newest else "ORDER BY at, key"
        statement = f"""
            SELECT head.* FROM jsonb_array_elements_text(%(lanes)s::jsonb) AS name, LATERAL (
                SELECT {_columns(whole, page.payloads)} FROM {self.table}
                WHERE lane = name AND at >= 0 AND {within} {order} {LIMIT.format("share")}
            ) AS head {order} LIMIT %(limit)s::bigint"""
        at, key = page.after or (0, "")
        values = {"lanes": to_json(page.lanes), "limit": page.limit, "share": share, "due": due}
        return _records(cursor, statement, values | {"at": at, "key": key})

    def count(self, cursor: Cursor, lanes: Sequence[str], limit: int) -> int:
        rows = f"SELECT FROM {self.table} WHERE lane = ANY({LANES}) AND at >= 0 ORDER BY lane, at"
        statement = f"SELECT count(*) FROM ({rows} {LIMIT.format('limit')}) AS some_rows"
        return int(one_row(cursor, statement, {"lanes": to_json(lanes), "limit": limit})[0])

    def claim(
        self, cursor: Cursor, lanes: Sequence[str], due: int, limit: int, into: str, rev: int
    ) -> list[Record]:
        if len(lanes) > 1:
            return super().claim(cursor, lanes, due, limit, into, rev)
        head = f"lane = %(lane)s AND at >= 0 ORDER BY at, key {LIMIT.format('limit')}"
        return self._move(cursor, head, lane=lanes[0], limit=limit, due=due, into=into, rev=rev)

    def take(
        self, cursor: Cursor, keys: list[str], lanes: set[str], due: int, into: str, rev: int
    ) -> list[Record]:
        chosen = f"key = ANY({KEYS}) AND lane = ANY({LANES})"
        return self._move(
            cursor, chosen, keys=to_json(keys), lanes=to_json(lanes), due=due, into=into, rev=rev
        )

    def _move(self, cursor: Cursor, chosen: str, **values: object) -> list[Record]:
        # A claim is not synced to disk. If a crash loses it, the jobs are just waiting again.
        statement = f"""
            UPDATE {self.table} SET lane = %(into)s, rev = %(rev)s::bigint
            WHERE (SELECT set_config('synchronous_commit', 'off', true)) = 'off' AND ctid = ANY(ARRAY(
                SELECT ctid FROM {self.table} WHERE at <= %(due)s::bigint AND {chosen} FOR UPDATE SKIP LOCKED
            )) RETURNING {_columns(True, True)}"""
        return _records(cursor, statement, values)

    def write(
        self,
        cursor: Cursor,
        creates: Sequence[Record],
        updates: Sequence[Record],
        deletes: Sequence[Record],
        rev: int,
    ) -> bool:
        records = (*creates, *updates, *deletes)
        is_small = 1 < len(records) <= MOST_RECORDS and fits_one_statement(records)
        # The plain statement for one record has no place for a time limit.
        if not is_small and (len(records) > 1 or lock_wait.get() is None):
            return super().write(cursor, creates, updates, deletes, rev)
        try:
            return self._small_write.run(cursor, creates, updates, deletes, rev)
        except Exception as error:
            return _state(error) != UNIQUE_VIOLATION and self.failed_write(error)

    def insert_one(self, cursor: Cursor, record: Record, rev: int) -> bool:
        cursor.execute(
            self._insert_one, (record.key, record.lane, record.at, record.body, record.payload, rev)
        )
        inserted: bool = cursor.rowcount == 1
        return inserted

    def insert(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        if len(batch) == 1:
            return self.insert_one(cursor, batch[0], rev)
        statement = f"""{self._insert}
            SELECT given->>0, given->>1, (given->2)::bigint, given->>3, given->>4, %s::bigint
            FROM jsonb_array_elements(%s::jsonb) AS given ON CONFLICT DO NOTHING"""
        cursor.execute(statement, (rev, to_json(batch)))
        return int(cursor.rowcount)

    def update(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        change = f"""UPDATE {self.table} SET rev = %(rev)s::bigint, lane = %(given)s::jsonb->key->>1,
            at = (%(given)s::jsonb->key->2)::bigint, body = %(given)s::jsonb->key->>3"""
        given = {each.key: (each.rev, each.lane, each.at, each.body) for each in batch}
        return _if_unchanged(cursor, change, given, rev)

    def delete(self, cursor: Cursor, batch: Sequence[Record], rev: int) -> int:
        return _if_unchanged(
            cursor, f"DELETE FROM {self.table}", {each.key: (each.rev,) for each in batch}, rev
        )

    def in_autocommit(self, connection: Any) -> bool:
        return bool(connection.autocommit)

    def is_deadlock(self, error: Exception) -> bool:
        return _state(error) in ("40P01", "40001")

    def is_lock_timeout(self, error: Exception) -> bool:
        return _state(error) == "55P03"

    def describe(self, error: Exception) -> str:
        if _state(error).startswith("22"):  # these messages quote the value
            return f"the server refused a value ({type(error).__name__})"
        # The full text adds DETAIL and CONTEXT, which can quote whole rows.
        return getattr(getattr(error, "diag", None), "message_primary", None) or _without_detail(error)

    @contextmanager
    def schema_lock(self, cursor: Cursor) -> Iterator[None]:
        if (encoding := one_row(cursor, "SHOW server_encoding")[0]) != "UTF8":
            raise StoreError(f"The store needs a PostgreSQL database with the encoding UTF8, not {encoding}")
        with self.transaction(cursor):
            cursor.execute(f"SELECT pg_advisory_xact_lock({zlib.crc32(self.table_name.encode())})")
            yield

    def create_table(self, cursor: Cursor, table: str, index: str) -> None:
        super().create_table(cursor, table, index)
        # Every job leaves dead entries at the head of its lane, and claims wade through them until a vacuum.
        # Compressing a large payload takes longer than writing it.
        cursor.execute(
            f"""ALTER TABLE {self.table} ALTER payload SET STORAGE EXTERNAL, SET (
            autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
            autovacuum_vacuum_cost_limit = 2000, vacuum_truncate = false)"""
        )
        _enable_row_security(cursor, self.table)

    def upgrade_table(self, cursor: Cursor) -> None:
        _secure_existing_table(cursor, self.table)

    def check_access(self, cursor: Cursor) -> None:
        _refuse_if_hidden(cursor, self.table)

    def risks(self, cursor: Cursor) -> list[Risk]:
        # Neon's own storage makes a commit durable, and it turns fsync off by design.
        on_neon = one_row(cursor, "SELECT current_setting('neon.tenant_id', true)")[0]
        names = ["synchronous_commit"] if on_neon else ["fsync", "synchronous_commit"]
        return [
            Risk(f"PostgreSQL has {name} = off, so a crash can lose accepted jobs", f"Set {name} = on.")
            for name in names
            if one_row(cursor, f"SHOW {name}")[0] == "off"
        ]


class PooledCursor:
    """A cursor behind a pooler such as PgBouncer, where each transaction may get another session.

    Our settings go with the first statement of each transaction, and last only as long as that does. They are
    in the same message, which the server runs as one transaction, so they cost no round trip.
    """

    def __init__(self, connection: Any, settings: dict[str, str]) -> None:
        calls = [f"set_config('{name}', '{value}', true)" for name, value in settings.items()]
        self._preamble = f"SELECT {', '.join(calls)}; "
        self._is_psycopg3 = hasattr(connection, "prepare_threshold")
        if self._is_psycopg3:
            from psycopg import ClientCursor  # only this one puts values into a message of two statements

            self._cursor: Cursor = ClientCursor(connection)
        else:
            self._cursor = connection.cursor()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def execute(self, statement: str, *values: Any) -> None:
        is_first = self._cursor.connection.info.transaction_status == _NO_TRANSACTION
        if not is_first or statement.startswith("VACUUM"):  # which cannot run in a transaction
            self._cursor.execute(statement, *values)
            return
        self._cursor.execute(self._preamble + statement, *values)
        if self._is_psycopg3:  # psycopg2 is at the last result already
            self._cursor.nextset()


class _SmallWrite:
    """A conditional write of a few records as one statement, and so one round trip.

    A statement cannot roll back a part of itself, so it locks and checks first, and changes only if all is
    well.
    """

    def __init__(self, table: str) -> None:
        self._statement = " ".join(_SMALL_WRITE.format(table=table).split())

    def run(
        self,
        cursor: Cursor,
        creates: Sequence[Record],
        updates: Sequence[Record],
        deletes: Sequence[Record],
        rev: int,
    ) -> bool:
        """Raises a unique violation, with nothing changed, if another creates a key after the check."""
        values = {
            "revs": to_json({each.key: each.rev for each in (*updates, *deletes)}),
            "expected": len(updates) + len(deletes),
            "updates": to_json({each.key: (each.lane, each.at, each.body) for each in updates}),
            "deletes": to_json([each.key for each in deletes]),
            "creates": to_json({each.key: (each.lane, each.at, each.body, each.payload) for each in creates}),
            "rev": rev,
            "wait": _lock_timeout(),
        }
        return bool(one_row(cursor, self._statement, values)[0])


def _lock_timeout() -> str:
    return f"{seconds * 1000:.0f}ms" if (seconds := lock_wait.get()) else SETTINGS["lock_timeout"]


def _enable_row_security(cursor: Cursor, table: str) -> None:
    """Hide the table, which holds jobs' args and the signing secret, from other roles.

    Hosts such as Supabase grant every new table to an anonymous role, and serve it over HTTP.
    """
    cursor.execute(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")


def _secure_existing_table(cursor: Cursor, table: str) -> None:
    """Roles that log in and may write keep their access, since the site's workers may be among them."""
    ours_and_open = f"""SELECT pg_has_role(relowner, 'USAGE') AND NOT relrowsecurity
        FROM pg_class WHERE oid = '{table}'::regclass"""
    if not one_row(cursor, ours_and_open)[0]:
        return
    writers = f"""SELECT string_agg(quote_ident(rolname), ', ') FROM pg_roles
        WHERE rolcanlogin AND NOT rolsuper AND has_table_privilege(oid, '{table}', 'INSERT')"""
    if roles := one_row(cursor, writers)[0]:
        cursor.execute(f"CREATE POLICY pseudocron ON {table} TO {roles} USING (true)")
    _enable_row_security(cursor, table)


def _refuse_if_hidden(cursor: Cursor, table: str) -> None:
    hidden, role = one_row(cursor, f"SELECT row_security_active('{table}'), quote_ident(current_user)")
    if hidden:
        raise StoreError(
            f"Row-level security hides the store's table from the role {role}. Connect as the table's owner, "
            f"or have the owner run: CREATE POLICY {role} ON {table} TO {role} USING (true)"
        )


def _columns(whole: bool, payloads: bool) -> str:
    if not whole:
        return "key, lane, at, ''"
    return "key, lane, at, body, payload, rev" if payloads else "key, lane, at, body, '', rev"


def _records(cursor: Cursor, statement: str, values: object) -> list[Record]:
    cursor.execute(statement, values)
    return list(starmap(Record, cursor.fetchall()))


def _if_unchanged(cursor: Cursor, change: str, given: object, rev: int) -> int:
    """`given` maps each key to an array that starts with the `rev` that it must have."""
    statement = f"""{change} WHERE key = ANY(ARRAY(SELECT jsonb_object_keys(%(given)s::jsonb)))
        AND rev = (%(given)s::jsonb->key->0)::bigint"""
    cursor.execute(statement, {"given": to_json(given), "rev": rev})
    return int(cursor.rowcount)


def _state(error: Exception) -> str:
    return getattr(getattr(error, "diag", None), "sqlstate", None) or ""


def _limit_waits(connection: Any) -> None:
    """psycopg waits for ever on a silent server, and keepalives do not notice when a proxy answers them."""
    wait = connection.wait

    def limited(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        deadline = time.monotonic() + REPLY_SECONDS
        try:
            wanted = next(steps)
            while True:
                if psycopg_blocks_greenlets():
                    _wait_for_socket(connection, wanted)
                ready = yield wanted  # nothing is ready after each tenth of a second of silence
                if ready:
                    deadline = time.monotonic() + REPLY_SECONDS
                elif time.monotonic() > deadline:
                    raise TimeoutError(f"no answer for {REPLY_SECONDS} s")
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value

    connection.wait = lambda steps, *args, **options: wait(limited(steps), *args, **options)


def _wait_for_socket(connection: Any, events: int) -> None:
    """gevent has patched `selectors`, so other greenlets run meanwhile. psycopg then has no need to wait."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), int(events))  # psycopg numbers them as `selectors` does
        if not selector.select(REPLY_SECONDS):
            raise TimeoutError(f"no answer for {REPLY_SECONDS} s")


def _without_detail(error: Exception) -> str:
    """For asyncpg, whose errors have no `diag`."""
    return str(error).partition("\nDETAIL:")[0]
