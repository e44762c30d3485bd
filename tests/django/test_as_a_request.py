"""A job has what a view has, and takes nothing that a page needs."""

import re
from pathlib import Path

import pytest

on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
# How an async job runs: on a loop of its own, on one that jobs share, and on a command's loop from a thread.
RUN = """
        import asyncio, threading
        import pseudocron as pc
        from dataclasses import replace
        from django.core.management import call_command
        from django.db import connection, connections, transaction
        from pseudocron import context, task

        def on_a_shared_loop():
            runtime = context.current_runtime()
            settings, runtime.settings = runtime.settings, replace(runtime.settings, async_jobs=5)
            pc.run_due()
            runtime.settings = settings

        WAYS = pc.run_due, on_a_shared_loop, lambda: call_command("cron", "run", "--quiet")
"""


def test_a_job_has_the_language_zone_and_prefix_of_its_enqueue(site):
    site.configure("FORCE_SCRIPT_NAME = '/site'; TIME_ZONE = 'UTC'")
    site.script(f"""{RUN}
        from datetime import datetime
        from django.urls import get_script_prefix, set_script_prefix
        from django.utils import timezone, translation

        def active():
            offset = timezone.get_current_timezone().utcoffset(datetime(2030, 1, 1)).total_seconds() / 60
            return [translation.get_language(), offset, get_script_prefix()]

        @task
        def plain():
            found = active()
            translation.activate("nl")  # which the next job must not inherit
            return found

        @task
        async def on_loop():
            return active()

        for run in WAYS:
            with translation.override("de"), timezone.override("Asia/Tokyo"):
                set_script_prefix("/proxy")
                own = plain.enqueue(), on_loop.enqueue()
                set_script_prefix("/site")
            with timezone.override(timezone.get_fixed_timezone(-90)):
                fixed = plain.enqueue()
            usual = plain.enqueue(), on_loop.enqueue()
            assert usual[0].data.context is None and own[0].meta == {{}}
            run()
            assert [job.refresh().result for job in own] == [["de", 540, "/proxy/"]] * 2
            assert fixed.refresh().result == ["en-us", -90, "/site/"]
            assert [job.refresh().result for job in usual] == [["en-us", 0, "/site/"]] * 2
    """)


def test_wrappers_and_queries_share_a_thread_and_variables(site):
    site.script(f"""{RUN}
        from contextvars import ContextVar
        from asgiref.sync import sync_to_async
        from django.utils import translation

        tenant = ContextVar("tenant")

        @pc.around_job
        def as_tenant(job):
            connection.tenant, token = job.id, tenant.set(job.id)
            with translation.override("de"):
                yield
            tenant.reset(token)

        def seen():
            return [connection.tenant, tenant.get(), translation.get_language()]

        @task(max_attempts=1)
        async def on_loop():
            await asyncio.sleep(0.01)
            return await sync_to_async(seen)()

        plain = task(name="plain", max_attempts=1)(seen)

        def check():
            for run in WAYS:
                jobs = [*on_loop.enqueue_many([{{}}] * 3), plain.enqueue()]
                run()
                for job in jobs:
                    assert job.refresh().result == [job.id, job.id, "de"], (run, job, job.error)

        check()

        @pc.around_job
        async def inner(job):
            assert await sync_to_async(seen)() == [job.id, job.id, "de"]
            yield

        check()
    """)


def test_admins_get_one_mail_for_a_job_that_has_failed_for_good(site):
    site.configure("""
        import django
        ADMINS = ["ops@example.com"] if django.VERSION >= (6, 0) else [("Ops", "ops@example.com")]
        EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
    """)
    site.script(f"""{RUN}
        import logging
        from django.conf import settings
        from django.core import mail
        from django.utils.log import AdminEmailHandler

        @task(max_attempts=2, backoff=0)
        def charge(card: str):
            raise RuntimeError("declined")

        def mails(**options):
            mail.outbox = []
            job = charge.using(**options).enqueue("4242" + "4242")
            pc.run_due()
            assert job.refresh().state == "failed"
            return mail.outbox

        [one] = mails()
        assert "charge" in one.subject and "Traceback" in one.body and "42424242" not in one.body
        [one] = mails(expires=0.000001)
        assert "Expired" in one.subject
        settings.DEBUG = True
        assert mails() == []
        settings.DEBUG = False
        logging.getLogger().addHandler(AdminEmailHandler())  # which has our own log lines already
        assert [("giving up" in one.subject) for one in mails(max_attempts=1)] == [True]
    """)


@on_postgres
def test_jobs_leave_the_pool_to_pages_and_close_their_connections(site, database):
    site.configure("DATABASES['default']['OPTIONS'] = {'pool': {'min_size': 1, 'timeout': 2}}")
    site.script(f"""{RUN}
        import gc, time
        from asgiref.sync import sync_to_async

        gc.disable()
        all_hold_one = threading.Barrier(3)

        def hold():
            connection.cursor().execute("SET application_name = 'job'")
            all_hold_one.wait(20)
            all_hold_one.wait(20)

        @task(max_attempts=1)
        async def on_loop():
            await sync_to_async(hold)()

        plain = task(name="plain", max_attempts=1)(hold)

        def held_by_jobs():
            with connection.cursor() as cursor:
                names = "pg_stat_activity WHERE application_name = 'job' AND datname = current_database()"
                return cursor.execute(f"SELECT count(*) FROM {{names}}").fetchone()[0]

        for run in WAYS[:2]:
            jobs = plain.enqueue(), on_loop.enqueue()
            (thread := threading.Thread(target=run)).start()
            all_hold_one.wait(20)
            assert held_by_jobs() == 2
            all_hold_one.wait(20)
            thread.join()
            assert [job.refresh().state for job in jobs] == ["done"] * 2
            deadline = time.monotonic() + 20
            while held_by_jobs():
                assert time.monotonic() < deadline
    """)


@on_postgres
def test_an_async_job_recovers_from_a_dropped_connection(site, database):
    site.configure("DATABASES['default'] |= {'CONN_MAX_AGE': 600}")
    site.script(f"""{RUN}
        from asgiref.sync import sync_to_async

        @task(max_attempts=2, backoff=0)
        async def query():
            ends_itself = pc.current_job().attempt == 1
            sql = "SELECT pg_terminate_backend(pg_backend_pid())" if ends_itself else "SELECT 1"
            await sync_to_async(lambda: connection.cursor().execute(sql) and None)()

        for run in WAYS:
            job = query.enqueue()
            run()
            assert [one.outcome for one in job.refresh().history] == ["error", "done"], run
    """)


def test_on_sqlite_a_page_that_has_read_can_still_write_beside_a_job(site):
    site.script(f"""{RUN}
        from pseudocron.frameworks import django_sqlite
        from shop.models import Order

        call_command("migrate", run_syncdb=True, verbosity=0)
        gave_way, page_has_ended = threading.Semaphore(0), threading.Event()
        django_sqlite.sleep = lambda _: gave_way.release() or page_has_ended.wait(20)

        @task(max_attempts=1)
        def create():
            return Order.objects.create().id

        @task(max_attempts=1)
        @transaction.atomic
        def create_in_a_transaction():
            return Order.objects.create().id

        for one in create, create_in_a_transaction:
            job, thread = one.enqueue(), threading.Thread(target=pc.run_due)
            page_has_ended.clear()
            with transaction.atomic():
                Order.objects.count()
                thread.start()
                assert gave_way.acquire(timeout=20)
                ours = Order.objects.create().id
            page_has_ended.set()
            thread.join()
            assert job.refresh().result == ours + 1
    """)


@on_postgres
def test_the_default_store_connects_through_the_engine(site, database):
    site.write("engine/__init__.py", "")
    site.write(
        "engine/base.py",
        """
        from django.db.backends.postgresql import base

        class DatabaseWrapper(base.DatabaseWrapper):
            def get_new_connection(self, params):
                return super().get_new_connection(params | {"user": self.settings_dict["REAL_USER"]})
        """,
    )
    site.configure("DATABASES['default'] |= {'REAL_USER': DATABASES['default']['USER']}")
    site.configure(
        "DATABASES['default'] |= {'ENGINE': 'engine', 'USER': 'nobody', 'OPTIONS': {'pool': False}}"
    )
    site.script(f"""{RUN}
        from shop.tasks import ship
        assert ship.enqueue(1).refresh().state == "waiting"
    """)


@on_postgres
def test_the_how_to_for_django_tenants(site, database):
    page = (Path(__file__).parents[2] / "docs/django-tenants.md").read_text()
    site.write("blog/tasks.py", "\n".join(re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)))
    site.configure("""
        DATABASES["default"] |= {"ENGINE": "django_tenants.postgresql_backend", "CONN_MAX_AGE": 600}
        SHARED_APPS = TENANT_APPS = INSTALLED_APPS = [*INSTALLED_APPS, "django.contrib.contenttypes"]
        DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
        TENANT_MODEL = TENANT_DOMAIN_MODEL = "shop.Order"
        PSEUDOCRON = {"threads": 1}
    """)
    site.script(f"""{RUN}
        import time, pytest
        from asgiref.sync import async_to_sync, sync_to_async
        from django.core.exceptions import SynchronousOnlyOperation
        from django_tenants.utils import schema_context
        from blog.tasks import queue_reindex, reindex

        connection.cursor().execute("CREATE SCHEMA acme; CREATE SCHEMA globex")
        seen = []

        @pc.on("event")
        def schema():
            seen.append(connection.cursor().execute("SELECT current_schema()").fetchone()[0])

        @task
        async def on_loop():
            await sync_to_async(schema)()

        plain = task(schema)
        for number, run in enumerate(WAYS):
            seen.clear()
            for name in "acme", "globex":
                with schema_context(name), transaction.atomic():
                    plain.enqueue(), on_loop.enqueue()
                    assert [queue_reindex().duplicate for _ in range(2)] == [False, True]
            pc.schedule_single_event(time.time(), "event")
            run()
            assert sorted(seen) == ["acme", "acme", "globex", "globex", "public"], (run, seen)
        assert not pc.find_jobs(state=["waiting", "failed"])

        async def async_view():
            with pytest.raises(SynchronousOnlyOperation):
                queue_reindex()
            assert (await plain.aenqueue()).meta == {{"schema": "acme"}}

        with schema_context("acme"):
            async_to_sync(async_view)()
    """)


def test_an_async_test_drains_inside_its_own_transaction_and_on_its_own_loop(site):
    site.write(
        "shop/tests.py",
        """
        import asyncio
        from django.test import TestCase
        from pseudocron import task
        from pseudocron.testing import Harness
        from shop.models import Order
        from shop.tasks import ship

        @task
        async def count():
            return [await Order.objects.filter(state="shipped").acount(), id(asyncio.get_running_loop())]

        class Async(TestCase):
            async def test_drain(self):
                await ship.aenqueue((await Order.objects.acreate()).id)
                job = await count.aenqueue()
                await Harness().adrain(raise_errors=True)
                assert (await job.arefresh()).result == [1, id(asyncio.get_running_loop())]
        """,
    )
    assert "Ran 1 test" in site.manage("test")


def test_every_process_knows_the_mail_task_before_its_first_mail(site):
    site.configure("EMAIL_BACKEND = 'pseudocron.django.EmailBackend'")
    site.script("""
        from pseudocron.site.registry import registry
        assert "my_execute_task_pseudocron.send_mail" in registry.handlers
    """)
