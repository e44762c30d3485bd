from importlib.util import find_spec

import pytest

from tests.django.conftest import Site
from tests.support.databases import new_database
from tests.support.waiting import wait_for

CELERY = """
    from celery import Celery
    from pseudocron.celery import install

    app = Celery("mysite")
    install(app)
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.autodiscover_tasks(related_name="jobs")
"""

JOBS = """
    from celery import shared_task
    from shop.models import Order

    @shared_task(name="count")
    def count(*words):
        note(" ".join([str(Order.objects.count()), *map(str, words)]))
        return 1
"""


@pytest.fixture
def site(project):
    site = Site(project)
    site.write("mysite/__init__.py", "from .celery import app")
    site.write("mysite/celery.py", CELERY)
    site.write("shop/jobs.py", JOBS)
    return site


TRANSACTIONS = """
    from contextlib import suppress
    import pytest
    from celery import chord, exceptions, group
    from django.core.management import call_command
    from django.db import transaction
    from django_celery_results.models import GroupResult, TaskResult
    from pseudocron import find_jobs, run_due
    from shop.jobs import count
    from shop.models import Order

    call_command("migrate", run_syncdb=True, verbosity=0)
    with suppress(KeyError), transaction.atomic():
        chord([count.s("undone")], count.s())()
        raise KeyError
    assert find_jobs() == []
    with transaction.atomic():
        result = chord([count.s("part")], count.s())()
        count.delay_on_commit("on commit")
        count.delay("revoked").revoke()
        Order.objects.create()
        with pytest.raises(exceptions.TimeoutError, match="only after the commit"):
            result.get(timeout=30)
    run_due()
    group(count.s()).freeze().save()
    assert GroupResult.objects.count() == 1
    assert result.get(timeout=0) == 1
    assert TaskResult.objects.get(task_id=result.id).status == "SUCCESS"
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_tasks_follow_atomic_and_results_reach_django_celery_results(site, kind, request):
    site.configure("INSTALLED_APPS += ['django_celery_results']; CELERY_RESULT_BACKEND = 'django-db'")
    site.configure("MIGRATION_MODULES = {'django_celery_results': None}; PSEUDOCRON = {'threads': 1}")
    if kind == "sqlite":
        site.script(TRANSACTIONS)
    else:
        with new_database(kind) as url:
            site.use_database(url)
            site.script(TRANSACTIONS)
    assert sorted(site.project.notes()) == ["1 [1]", "1 on commit", "1 part"]


VIEWS = """
    from datetime import timedelta
    from django.http import HttpResponse
    from django.urls import path
    from django.utils.timezone import now
    from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

    def add(request):
        soon = ClockedSchedule.objects.create(clocked_time=now() + timedelta(seconds=0.3))
        PeriodicTask.objects.create(name="once", task="count", args='["once"]', clocked=soon, one_off=True)
        PeriodicTask.objects.create(name="bad", task="count", headers="[", clocked=soon, one_off=True)
        return HttpResponse()

    def edit(request):
        row = PeriodicTask.objects.get(name="declared")
        row.interval = IntervalSchedule.objects.create(every=200_000, period="microseconds")
        row.args = '["edited"]'
        row.save()
        return HttpResponse()

    def rows(request):
        return HttpResponse(" ".join(sorted(PeriodicTask.objects.enabled().values_list("name", flat=True))))

    urlpatterns = [path("", rows), path("add", add), path("edit", edit)]
"""


@pytest.mark.skipif(not find_spec("django_celery_beat"), reason="django-celery-beat is not installed")
def test_django_celery_beats_rows_run_and_an_edit_takes_effect(site):
    site.configure(
        "INSTALLED_APPS += ['django_celery_beat']; MIGRATION_MODULES = {'django_celery_beat': None}"
    )
    site.configure("CELERY_BEAT_SCHEDULE = {'declared': {'task': 'count', 'schedule': 3600}}")
    site.write("mysite/urls.py", VIEWS)
    site.manage("migrate", "--run-syncdb")
    server, notes = site.serve(), site.project.notes
    assert server.request("/add")[0] == 200
    wait_for(lambda: notes() == ["0 once"] and server.request()[1] == "bad declared")
    assert server.request("/edit")[0] == 200
    wait_for(lambda: len(notes()) >= 3)
    assert set(notes()[1:]) == {"0 edited"}
    assert "Cannot run the periodic task 'bad'" in server.output
