"""A project's own tests."""

import pytest

from pseudocron import PseudoCron

TEST_CASES = """
    import threading
    from contextlib import suppress
    from django.db import transaction
    from django.test import TestCase, TransactionTestCase
    from pseudocron import UnknownHook, add_task_to_queue
    from pseudocron.testing import Harness
    from mysite.wsgi import application
    from shop.models import Order
    from shop.tasks import ship

    class Shipping:
        def test_a_job_runs_when_the_test_says(self):
            harness, order = Harness(), Order.objects.create()
            assert harness.enqueued() == [] and application.runtime.clock is None
            application.start()
            assert not [one for one in threading.enumerate() if one.name.startswith("pseudocron")]
            ship.using(delay=3600).enqueue(order.id)
            assert (harness.drain(), harness.advance(3601)) == (0, 1)
            assert Order.objects.get().state == "shipped"
            ship.enqueue(0)
            self.assertRaises(UnknownHook, add_task_to_queue, "shp")

        def test_blocks_commit_and_roll_back(self):
            harness = Harness()
            assert harness.enqueued() == [] and application.runtime.clock is None
            with transaction.atomic():
                first = ship.enqueue(1)
                ship.using(after=first).enqueue(2)
                with suppress(ZeroDivisionError), transaction.atomic():
                    ship.enqueue(3)
                    1 / 0
                assert harness.enqueued() == []
            with suppress(ZeroDivisionError), transaction.atomic():
                ship.enqueue(4)
                1 / 0
            assert sorted(job.args["order_id"] for job in harness.enqueued(ship)) == [1, 2]

    class InTestCase(Shipping, TestCase):
        def test_captured_callbacks_add_a_job_once(self):
            with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
                ship.enqueue(1)
            Harness().assert_enqueued(ship)

    class InTransactionTestCase(Shipping, TransactionTestCase):
        pass
"""
OWN_RUNNER = """
import sys, django
django.setup()
from django.test.runner import DiscoverRunner
sys.exit(DiscoverRunner().run_tests(["shop"]))
"""
RUNNERS = {
    "manage.py": ["manage.py", "test"],
    "parallel": ["manage.py", "test", "--parallel", "2"],
    "pytest": ["-m", "pytest", "shop/tests.py"],
    "a script": ["-c", OWN_RUNNER],
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_test_has_a_store_of_its_own(site, runner):
    site.configure("PSEUDOCRON = {'store': 'sqlite:///real.db', 'trigger': 'thread'}")
    site.write("shop/tests.py", TEST_CASES)
    site.project.environ["TMPDIR"] = str(site.folder)
    output = site.run(*RUNNERS[runner])
    assert "Ran 5 tests" in output or "5 passed" in output
    assert not (site.folder / "instance").exists() and not list(site.folder.glob("pseudocron-*"))


@pytest.mark.parametrize("runner", RUNNERS)
def test_tests_neither_read_nor_write_the_real_store(site, runner):
    store = f"sqlite:///{site.folder}/real.db"
    site.configure(f"PSEUDOCRON = {{'store': {store!r}}}")
    real = PseudoCron(store=store, produce_only=True)
    real.add_task_to_queue("shop.ship", {"order_id": 7})
    site.write(
        "shop/tests.py",
        """
        from django.test import SimpleTestCase
        from pseudocron import find_jobs
        from shop.tasks import ship

        class One(SimpleTestCase):
            def test_starts_empty(self):
                assert not find_jobs()
                ship.enqueue(8)

            test_so_does_the_next = test_starts_empty

        class Two(One): ...
        """,
    )
    output = site.run(*RUNNERS[runner])
    assert "Ran 4 tests" in output or "4 passed" in output
    assert [job.args for job in real.find_jobs()] == [{"order_id": 7}]


def test_outside_tests_djangos_test_case_is_untouched(site):
    site.configure("EMAIL_BACKEND = 'django.core.mail.backends.locmem.EmailBackend'")
    site.script("""
        from django.core.mail import send_mail
        from django.test import SimpleTestCase
        from shop.tasks import ship

        send_mail("Hello", "", "a@shop.test", ["b@shop.test"])
        ship.enqueue(1)
        assert "run" not in vars(SimpleTestCase)
    """)
    assert (site.folder / "instance").exists()


@pytest.mark.parametrize("keywords", ["", ", store='sqlite:///real.db'"])
def test_so_it_is_with_only_the_line_in_wsgi_py(site, keywords):
    site.configure("INSTALLED_APPS.remove('pseudocron.django')")
    wsgi = site.folder / "mysite/wsgi.py"
    wsgi.write_text(wsgi.read_text().replace("application())", f"application(){keywords})"))
    site.write("shop/tests.py", TEST_CASES)
    assert "Ran 5 tests" in site.manage("test")
    assert not (site.folder / "instance").exists()


def test_on_postgresql_with_the_fixtures_and_a_job_queued_at_start(site, postgres):
    site.use_database(postgres)
    site.write("shop/tests.py", TEST_CASES)
    site.write("blog/tasks.py", "from shop.tasks import ship; ship.enqueue(0)")
    site.write(
        "test_fixtures.py",
        """
        from django.db import transaction
        from shop.tasks import ship

        def test_a_duplicate_is_known_at_once_as_in_production(db, cron_harness, cron_clock):
            with transaction.atomic():
                jobs = [ship.using(unique="key", delay=60).enqueue(1) for _ in range(2)]
                assert jobs[1].duplicate
            cron_harness.assert_enqueued(ship)
            cron_clock.advance(60)
            assert cron_harness.drain(raise_errors=True) == 1
        """,
    )
    assert "6 passed" in site.run("-m", "pytest", "test_fixtures.py", "shop/tests.py")
    site.write("blog/tasks.py", "")
    assert "There is no store" in site.manage("cron", "task", "list", code=3)
