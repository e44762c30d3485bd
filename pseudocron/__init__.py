"""Background jobs and schedules for Python web apps, with no second process to run."""

# pytest and Alembic import our plugins, and so this file, even in a project that does not use us.
# So the public names, which are listed in functions.py, are loaded when one is first used.

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pseudocron.functions import *  # noqa: F403
else:  # a type checker that saw __getattr__ would accept any misspelt name

    def _load() -> None:
        names = vars(_import_module(f"{__name__}.functions"))
        public = {name: value for name, value in names.items() if name[0].isalpha()}
        for name, value in {**public, "__all__": sorted(public)}.items():
            globals().setdefault(name, value)  # a test may have patched it

    def __getattr__(name: str) -> object:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if _find_spec(f"{__name__}.{name}"):  # as in `from pseudocron import context`
                return _import_module(f"{__name__}.{name}")
            _load()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return sorted(globals())
