"""Finding out how a new process can load the app that this one runs."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from pseudocron.context import live_runtimes
from pseudocron.site.site import Site

_SPEC = re.compile(r"([\w.]+)(?::([\w.]+)(\(.*\))?)?", re.DOTALL)
_ADVICE = 'Set `app` to what loads it, such as "web:app" or "web:create_app()"'


class AppNotFound(Exception):
    pass


class AppSource(NamedTuple):
    spec: str  # as for `pseudocron --app`
    file: str = ""  # of the spec's module, if it was not imported by its name


def find_app(site: Site, *, may_rerun_main: bool) -> AppSource:
    if site.settings.app:
        return AppSource(site.settings.app)
    if spec := next((one for one in _arguments() if _is_loaded(one)), ""):
        # What the server loads may hold several sites.
        own_name = len(live_runtimes()) > 1 and _bound_name(site, may_rerun_main=False)
        return own_name or AppSource(spec)
    if found := _bound_name(site, may_rerun_main):
        return found
    if site.app and _is_command() and _is_loaded(spec := site.app.import_name):
        return AppSource(spec)  # the command found a factory there by itself, and would again
    if not site.app and "pseudocron.django" in sys.modules and "DJANGO_SETTINGS_MODULE" in os.environ:
        return AppSource("django:setup()")
    raise AppNotFound(f"No module-level name is bound to the app. {_ADVICE}")


def _is_command() -> bool:
    return not {"flask", "pseudocron"}.isdisjoint(Path(sys.argv[0]).parts[-2:] if sys.argv else ())


def _arguments() -> Iterator[str]:
    """What the server or the command may have been told to load."""
    options = getattr(sys.modules.get("uwsgi"), "opt", {})
    yield from (
        os.fsdecode(options[name]) for name in ("module", "wsgi") if isinstance(options.get(name), bytes)
    )
    for before, word in zip(["", *sys.argv], sys.argv, strict=False):
        if ":" in word or before in ("--app", "-A") or word.startswith("--app="):
            yield word.removeprefix("--app=").replace(".py:", ":").removesuffix(".py")
    if _is_command():
        yield os.environ.get("FLASK_APP", "").removesuffix(".py")
    if "gunicorn.app.wsgiapp" in sys.modules:
        # A bare module means its `application`. With none, the config names the app: gunicorn loads a
        # config file as the module `__config__`, and `-c python:name` under that name.
        yield from (f"{word}:application" for word in sys.argv[1:])
        for config in "__config__", *(word.partition("python:")[2] for word in sys.argv):
            yield getattr(sys.modules.get(config), "wsgi_app", None) or ""


def _is_loaded(spec: str) -> bool:
    match = _SPEC.fullmatch(spec)
    module = match and match[1] != "__main__" and sys.modules.get(match[1])
    return bool(match and module and (not match[2] or hasattr(module, match[2].partition(".")[0])))


def _bound_name(site: Site, may_rerun_main: bool) -> AppSource | None:
    target = site.app or site.served_in_place or site.owner
    # Python lists a module once its import has ended, so the one that imported the others comes last.
    modules = [module for module in reversed(list(sys.modules.values())) if isinstance(module, ModuleType)]
    for module in modules:
        names = vars(module)
        name = next((name for name, value in list(names.items()) if value is target), None)
        if name and (file := names.get("__file__")):
            if module.__name__ != "__main__":
                # uWSGI and mod_wsgi load a file under a name of their own making.
                importable = "." in module.__name__ or PathFinder.find_spec(module.__name__)
                return AppSource(f"{module.__name__}:{name}", "" if importable else os.path.abspath(file))
            if may_rerun_main:
                return _main(module, name, file)
    return None


def _main(module: ModuleType, name: str, file: str) -> AppSource:
    if b"__main__" not in Path(file).read_bytes():
        raise AppNotFound(
            f"A new process would run all of {Path(file).name} again. "
            'Put the code that starts the server under `if __name__ == "__main__":`'
        )
    if module.__spec__:
        return AppSource(f"{module.__spec__.name}:{name}")
    return AppSource(f"{Path(file).stem}:{name}", str(Path(file).absolute()))


def python() -> str:
    """Under uWSGI and mod_wsgi, `sys.executable` is the server."""
    if Path(sys.executable).name.lower().startswith(("python", "pypy")):
        return sys.executable
    return str(Path(sys.prefix, "bin", "python{}.{}".format(*sys.version_info)))


def working_directory() -> str:
    """Nothing if it has been deleted."""
    with suppress(FileNotFoundError):
        return os.getcwd()
    return ""


def _first_environment() -> dict[str, str]:
    """The variables from before the app's code could remove any, as far as they are still known."""
    entries = []
    with suppress(OSError):  # only Linux keeps them, and only until a server sets the process's title
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name.isidentifier() and equals} | dict(os.environ)


_FIRST_ENVIRONMENT = _first_environment()


def environment() -> dict[str, str]:
    """An app may remove a variable once it has read it, and needs it again to load in a new process."""
    return _FIRST_ENVIRONMENT | dict(os.environ)
