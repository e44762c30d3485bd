"""`test_eager` and the harness in a Django project."""

import django

TASKS = """
    from {library} import task as library_task
    from pseudocron import current_job, task
    from shop.models import Order

    ran = []

    @task
    def note(what):
        current_job().step("note", ran.append, what)

    @task
    def ship(order_id: int):
        note.enqueue(Order.objects.filter(id=order_id).update(state="shipped"))

    @library_task(takes_context=True)
    def greet(context, name, *others, loud=False):
        return name
"""

URLS = """
    from django.db import transaction
    from django.http import HttpResponse
    from django.urls import path
    from shop.tasks import note

    def view(request):
        with transaction.atomic(savepoint=False):
            note.enqueue("view")
        return HttpResponse()

    urlpatterns = [path("", view)]
"""

TESTS = """
    from datetime import timedelta
    from django.db import transaction
    from django.test import TestCase, TransactionTestCase
    from django.utils import timezone
    from {library} import signals
    from pseudocron import InvalidInput
    from pseudocron.testing import Harness
    from shop.models import Order
    from shop.tasks import greet, note, ran, ship

    class Rules:
        def setUp(self):
            ran.clear()

        def test_a_job_runs_at_the_commit(self):
            with transaction.atomic():
                order = Order.objects.create()
                job = ship.enqueue(order.id)
                with transaction.atomic():
                    note.enqueue("inner")
                Order.objects.count()
                assert ran == []
            assert sorted(ran, key=str) == [1, "inner"] and job.state == "done"
            assert Order.objects.get().state == "shipped"

        def test_a_rollback_runs_nothing(self):
            with self.assertRaises(KeyError), transaction.atomic():
                note.enqueue("lost")
                raise KeyError
            note.enqueue("kept")
            assert ran == ["kept"]

        def test_a_block_with_no_savepoint(self):
            self.client.get("/")
            assert ran == ["view"]
            with transaction.atomic(savepoint=False):
                note.enqueue("block")
            Order.objects.count()
            assert ran == ["view", "block"]

        async def test_aenqueue(self):
            await ship.aenqueue((await Order.objects.acreate()).id)
            assert ran == [1]

    class InATransaction(Rules, TestCase):
        def test_a_librarys_task_sends_its_signals_in_order(self):
            heard = []
            def hear(task_result, **_):
                heard.append(task_result.status)
            for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
                signal.connect(hear)
            assert greet.enqueue("Ada").return_value == "Ada"
            assert heard == ["READY", "RUNNING", "SUCCESSFUL"]

        def test_the_harness_takes_a_librarys_task(self):
            harness, later = Harness(), greet.using(run_after=timezone.now() + timedelta(hours=1))
            later.enqueue("Ada"), later.enqueue(name="Ada"), later.enqueue("Bob", "Eve", loud=True)
            for task in greet, "shop.tasks.greet":
                harness.assert_enqueued(task, count=3)
                harness.assert_enqueued(task, ["Ada"], count=2)
                harness.assert_enqueued(task, dict(name="Ada"), count=2)
                harness.assert_not_enqueued(task, ["Bob", "Eve"])
            with self.assertRaisesMessage(InvalidInput, "unexpected keyword argument 'nmae'"):
                harness.assert_not_enqueued(greet, dict(nmae="Ada"))

    class WithCommits(Rules, TransactionTestCase):
        pass
"""


def test_jobs_run_when_they_are_queued(site):
    library = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
    site.configure("""
        PSEUDOCRON = {"test_eager": True}
        TASKS = {"default": {"BACKEND": "pseudocron.django.TaskBackend"}}
    """)
    site.write("shop/tasks.py", TASKS.format(library=library))
    site.write("shop/tests.py", TESTS.format(library=library))
    site.write("mysite/urls.py", URLS)
    assert "Ran 10 tests" in site.manage("test")
