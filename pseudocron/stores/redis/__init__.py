"""The store on Redis or Valkey."""

from importlib.util import find_spec
from pathlib import Path

from pseudocron.model.errors import SettingsError
from pseudocron.stores.protocol import Store


def build(target: str, namespace: str, base: Path) -> Store:
    for module in "redis", "hiredis":
        if not find_spec(module):
            raise SettingsError(f"a Redis store needs the {module} package: pip install 'pseudocron[redis]'")
    from pseudocron.stores.redis.connections import Address
    from pseudocron.stores.redis.store import RedisStore

    return RedisStore(Address(target), namespace)
