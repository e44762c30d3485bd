"""`django://alias`: the SQL store in one of a Django project's `DATABASES`."""

from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from pseudocron.model.errors import SettingsError
from pseudocron.stores.protocol import Store
from pseudocron.stores.sql.server_store import DIALECTS, ServerStore

SERVERS = ("postgresql", "mysql")  # as Django names them; the second includes MariaDB

# These make the driver convert values for Django's fields. The store needs the driver's own ways.
_CONVERSIONS = ("context", "cursor_factory", "conv")


def build(target: str, namespace: str, base: Path) -> Store:
    alias = target.partition("://")[2]
    database = _database(alias)
    given = database.settings_dict
    is_socket = str(given["HOST"]).startswith("/")
    # The URL only names the place, in messages. `_connect` does not read it.
    url = sa.URL.create(
        f"{database.vendor}+{database.Database.__name__.lower()}",
        password=given["PASSWORD"] or None,
        host=None if is_socket else given["HOST"] or None,
        port=int(given["PORT"]) if str(given["PORT"]).isdigit() else None,
        database=given["NAME"] or None,
        query={"host": given["HOST"]} if is_socket else {},
    )
    creator = partial(_connect, alias, DIALECTS[database.vendor](namespace).connect_defaults)
    engine = sa.create_engine(url, creator=creator, poolclass=sa.NullPool, hide_parameters=True)
    return ServerStore(database.vendor, url, engine, namespace)


def _database(alias: str) -> Any:
    try:
        from django.conf import settings
        from django.db import connections
    except ImportError:
        settings = None
    if settings is None or not settings.configured:
        raise SettingsError("A django:// store needs a Django project. Use `manage.py cron`, or give a URL.")
    if alias not in connections or connections[alias].vendor not in SERVERS:
        raise SettingsError(
            f"store is django://{alias[:40]}, and DATABASES has no PostgreSQL or MySQL database of that name."
        )
    return connections.create_connection(alias)


def _connect(alias: str, defaults: dict[str, Any]) -> Any:
    """Through the project's ENGINE each time, since that may add a password that expires, or a tunnel."""
    database = _database(alias)
    if (options := database.settings_dict["OPTIONS"]).get("pool"):  # that is for pages, and we keep our own
        database.settings_dict = database.settings_dict | {"OPTIONS": options | {"pool": False}}
    given = {
        name: value for name, value in database.get_connection_params().items() if name not in _CONVERSIONS
    }
    connection = database.get_new_connection(defaults | given)
    if role := database.settings_dict["OPTIONS"].get("assume_role"):
        with connection.cursor() as cursor:
            cursor.execute("SELECT set_config('role', %s, false)", [role])
        connection.commit()
    return connection
