"""What the host allows, as far as environment variables and local files tell."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pseudocron.model.errors import SettingsError


class _Platform(NamedTuple):
    name: str
    variable: str
    threads: bool = False  # background threads keep running between requests
    serverless: bool = False  # the whole process stops once the response is sent
    keeps_files: bool = False
    has_volumes: bool = False  # it keeps only the files that are on one
    value: str = ".+"  # a pattern for the variable
    # Seconds that a request may run, which an inline run's lease must cover. A site's own limit cannot be
    # read, so this is the platform's highest: too long a lease only delays recovery, too short repeats a job.
    request_limit: float | None = None


_PYTHONANYWHERE = _Platform("PythonAnywhere", "PYTHONANYWHERE_DOMAIN", keeps_files=True, request_limit=300.0)
_AZURE = _Platform("Azure App Service", "WEBSITE_SITE_NAME", threads=True, has_volumes=True)
# Vercel comes before Lambda, on which it runs.
_PLATFORMS = (
    _PYTHONANYWHERE,
    _Platform("Vercel", "VERCEL", serverless=True, request_limit=1800.0),
    _Platform("Lambda", "AWS_LAMBDA_FUNCTION_NAME", serverless=True, request_limit=900.0),
    _Platform("Cloud Run", "K_SERVICE", serverless=True, request_limit=3600.0),
    _Platform("Heroku", "DYNO", threads=True),
    _Platform("Fly", "FLY_APP_NAME", threads=True, has_volumes=True),
    _Platform("Render", "RENDER", threads=True, has_volumes=True, value="true|1"),
    _Platform("Railway", "RAILWAY_PROJECT_ID", threads=True, has_volumes=True),
    _Platform("App Engine", "GAE_ENV", threads=True, has_volumes=True, value="(?!localdev).+"),
    _Platform("Fargate", "AWS_EXECUTION_ENV", threads=True, has_volumes=True, value="AWS_ECS_FARGATE"),
    _Platform("Cloud Run jobs", "CLOUD_RUN_JOB", threads=True, has_volumes=True),
    _AZURE,
)
_ORDINARY = _Platform("", "", threads=True, keeps_files=True)

_CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_DISKS = {"nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "afs", "fuse.glusterfs", "fuse.sshfs"}


def platform_name() -> str:
    """Empty on a host that is none of the known platforms."""
    return _platform().name


def threads_freeze(environ: Mapping[str, Any]) -> str | None:
    """Why background threads do not run in the process that got this WSGI environ, or None if they do."""
    platform = _platform()
    if not platform.threads:
        return platform.name
    if not getattr(sys.modules.get("uwsgi"), "has_threads", True):
        return "uWSGI without threads"
    return "CGI" if environ.get("wsgi.run_once") else None


def freezes_after_response() -> bool:
    """Whether the host stops the process as soon as a response is sent."""
    return _platform().serverless


def starts_on_demand() -> bool:
    """Whether a request may revive a server that was meant to stop: systemd's sockets, uWSGI's idle modes."""
    return "uwsgi" in sys.modules or "LISTEN_FDNAMES" in os.environ  # gunicorn removes LISTEN_FDS


def request_limit() -> float | None:
    """The longest that the host lets a request run, in seconds, where that is known."""
    return min(filter(None, (_harakiri(), _platform().request_limit)), default=None)


def default_store(instance: Path, installed: bool) -> str:
    """The URL of the store for a site that names none. `installed`: `instance` lies under `sys.prefix`."""
    platform = _platform()
    if not platform.keeps_files and not platform.has_volumes:
        raise SettingsError(
            f"The setting 'store' is required on {platform.name}, which discards local files and would "
            "lose queued jobs. Set PSEUDOCRON_STORE to a postgresql://, mysql:// or redis:// URL."
        )
    if installed:
        raise SettingsError(
            f"The setting 'store' is required: the instance folder {instance} lies inside the Python "
            "environment, and rebuilding that would lose queued jobs. Set PSEUDOCRON_STORE to a lasting "
            "place, such as sqlite:////var/lib/mysite/jobs.db, or give Flask an instance_path."
        )
    folder = instance.absolute() / "pseudocron"
    files, database = folder / "files", folder / "store.db"
    # SQLite's WAL is unsafe on a network disk. But a store that is there already may hold jobs.
    wants_files = os.path.exists(files) or _on_network_disk(folder)
    if platform is _PYTHONANYWHERE or (wants_files and not os.path.exists(database)):
        return files.as_uri()
    from sqlalchemy import URL  # slow to import, and only this store needs it

    return URL.create("sqlite", database=str(database)).render_as_string()


def release_folder(folder: Path) -> Path | None:
    """The `releases/N` folder that `folder` really lies in, if a deploy switches a link between such folders.

    The link, usually `current`, lies beside `releases` or on the way to `folder`.
    """
    for release in folder.resolve().parents:
        releases = release.parent
        if releases.name == "releases":
            links = filter(os.path.islink, [*releases.parent.glob("*"), *folder.absolute().parents])
            if any(Path(os.path.realpath(link)).parent == releases for link in links):
                return release
    return None


def container_without_volume(folder: Path) -> bool:
    """Whether this is a container, and `folder` goes when the container does."""
    marked = os.environ.get("KUBERNETES_SERVICE_HOST") or any(map(os.path.exists, _CONTAINER_MARKS))
    if not (marked or _platform().has_volumes):
        return False
    if _platform() is _PYTHONANYWHERE or _on_network_disk(folder):
        return False
    point, kind = _mount_of(folder)
    return point == Path("/") or kind in ("tmpfs", "ramfs")


def _on_network_disk(folder: Path) -> bool:
    if _platform() is _AZURE and folder.resolve().is_relative_to("/home"):
        return os.environ.get("WEBSITES_ENABLE_APP_SERVICE_STORAGE", "").lower() != "false"
    return _mount_of(folder)[1] in _NETWORK_DISKS


def _mount_of(folder: Path) -> tuple[Path | None, str]:
    """Where the folder's file system is mounted, and its type. None on a system that does not tell."""
    try:
        lines = os.fsdecode(_MOUNTS.read_bytes()).strip().split("\n")
    except OSError:
        return None, ""
    kinds = {Path(_unescape(point)): kind for _, point, kind, *_ in (line.split(" ") for line in lines)}
    folder = folder.resolve()
    point = next((place for place in (folder, *folder.parents) if place in kinds), Path("/"))
    return point, kinds.get(point, "")


def _platform() -> _Platform:
    if os.environ.get("VERCEL_ENV") == "development":  # Vercel's variables on a developer's own machine
        return _ORDINARY
    for platform in _PLATFORMS:
        if (value := os.environ.get(platform.variable)) and re.fullmatch(platform.value, value):
            return platform
    return _ORDINARY


def _harakiri() -> float | None:
    value = getattr(sys.modules.get("uwsgi"), "opt", {}).get("harakiri", 0)
    try:
        return float(value[-1] if isinstance(value, list) else value)  # a list if it was given twice
    except ValueError:
        return None


def _unescape(point: str) -> str:
    """The kernel writes a space in a mount point as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
