"""`django.tasks` on PostgreSQL, beside django-tasks-db. Needs Django 6, and so Python 3.12 or later."""

import sys
from importlib.util import find_spec

from benchmarks.measure import available, choices, heading, in_turn, rate, row, seconds
from pseudocron import run_due
from pseudocron.context import current_runtime
from tests.support.databases import new_database

JOBS = 2000
BACKENDS = {
    "pseudocron": ("pseudocron.django", "pseudocron.django.TaskBackend"),
    "django-tasks-db": ("django_tasks_db", "django_tasks_db.DatabaseBackend"),
}
TARGETS = {"enqueue": "2x", "drain": "10x"}

ran = []


def nothing(n):
    ran.append(n)


def set_up(name, url):
    import django
    from django.conf import settings
    from django.core.management import call_command

    app, backend = BACKENDS[name]
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password or "",
        "HOST": url.host,
        "PORT": url.port,
        "CONN_MAX_AGE": None,  # or the peer's worker would connect again for each task
    }
    tasks = {"default": {"BACKEND": backend}}
    settings.configure(INSTALLED_APPS=[app], DATABASES={"default": database}, TASKS=tasks, SECRET_KEY="bench")
    django.setup()
    call_command("migrate", verbosity=0)


def drain(name):
    from django.core.management import call_command

    if name == "pseudocron":
        run_due()
        current_runtime().process.reporter.signals.wait()
    else:
        call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload", verbosity=0)


def measure(name, count):
    """Each drains with its default settings, until the last outcome is stored and its signal is sent."""
    with new_database("postgres") as url:
        set_up(name, url)
        from django.tasks import task

        # The peer's worker finds a task by its module path.
        job = sys.modules[__name__].nothing = task(nothing)
        job.enqueue(-1)
        enqueue = rate(count - 1, job.enqueue)
        drained = count / seconds(drain, name)
        assert len(ran) == count
    return {"enqueue": enqueue, "drain": drained}


def main(rounds, quick=False, **_):
    if not find_spec("django.tasks"):
        print("(django.tasks is left out: it needs Django 6, and so Python 3.12 or later)")
    elif available("postgres"):
        figures = in_turn({name: (measure, name, 100 if quick else JOBS) for name in BACKENDS}, rounds)
        heading("`django.tasks` on PostgreSQL, jobs a second", *BACKENDS, "Ratio", "Target")
        for key, target in TARGETS.items():
            ours, theirs = (figures[name][key] for name in BACKENDS)
            row(key.capitalize(), ours, theirs, f"{ours / theirs:.1f}x", target)


if __name__ == "__main__":
    from benchmarks import django_tasks  # under its own name, which the peer's worker imports

    django_tasks.main(**choices(__doc__, TARGETS))
