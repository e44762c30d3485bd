"""The backend for `django.tasks` and the `django_tasks` package.

The first needs Django 6 and Python 3.12, so `.ci/newest-python` runs these too.
"""

import django
import pytest

from tests.support.waiting import wait_for

LIBRARIES = ["django.tasks", "django_tasks"] if django.VERSION >= (6, 1) else ["django_tasks"]

TASKS = """
    import asyncio
    from django.tasks import task
    from pseudocron import Fail, current_job
    from shop.models import Order

    @task
    def echo(*args, **kwargs):
        return args, kwargs

    @task(takes_context=True, max_attempts=3, backoff=10)
    def flaky(context, failures):
        if context.attempt <= failures:
            raise KeyError(context.attempt)
        return context.task_result.id == current_job().id, context.task_result.status

    @task
    def give_up():
        raise Fail("ValueError: no use")

    @task
    def nap():
        current_job().sleep("nap", 60)
        return "awake"

    @task
    def no_json():
        return object()

    @task
    def report(text, times):
        return {"rows": text * times if text else float("nan")}

    @task
    async def count():
        return await Order.objects.acount()

    everyone = asyncio.Barrier(6)

    @task(takes_context=True)
    async def meet(context):
        await everyone.wait()
        return context.attempt

    @task(concurrency_key="customer")
    def bill(customer: str, amount: int = 0) -> set:
        return amount
"""

TESTS = """
    import pickle
    from datetime import datetime, timedelta
    import pytest
    from asgiref.sync import async_to_sync
    from django.db import transaction
    from django.tasks import default_task_backend, signals, task
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
    from pseudocron import Fail, JobCancelled, get_job
    from pseudocron.django import TaskBackend
    from shop.models import Order
    from shop.tasks import bill, count, echo, flaky, give_up, nap, no_json, report

    def test_a_result_from_start_to_end(cron_harness):
        result = echo.enqueue(1, (2, 3), by={4: None})
        assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
        assert (result.args, result.kwargs) == ([1, [2, 3]], {"by": {"4": None}})
        assert get_job(result.id).name == "shop.tasks.echo"
        cron_harness.drain()
        result.refresh()
        assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
        assert result.return_value == [[1, [2, 3]], {"by": {"4": None}}]
        assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
        assert echo.get_result(result.id) == result == pickle.loads(pickle.dumps(result))

    def test_bad_input():
        with pytest.raises(TypeError):
            echo.enqueue(datetime.now())
        with pytest.raises(TaskResultMismatch):
            bill.get_result(echo.enqueue().id)
        for id in "", "nothing", "\\0", "x" * 5000, 7:
            with pytest.raises(TaskResultDoesNotExist):
                default_task_backend.get_result(id)
        with pytest.raises(InvalidTask, match="Did you mean 'max_attempts'"):
            task(max_atempts=1)(plain)
        with pytest.raises(InvalidTask, match="no argument 'user'"):
            task(concurrency_key="user")(plain)

    def plain():
        pass

    def test_priority_queue_backend_and_run_after(cron_harness, cron_clock):
        when = cron_clock.now + timedelta(hours=1)
        late = echo.using(run_after=when, queue_name="mail", priority=5, backend="other").enqueue()
        assert default_task_backend.get_result(late.id).task == late.task and late.backend == "other"
        order = []
        receiver = lambda task_result, **_: order.append(task_result.task.priority)
        signals.task_started.connect(receiver)
        for priority in 0, -100, 100:
            echo.using(priority=priority).enqueue()
        assert cron_harness.drain() == 3 and order == [100, 0, -100]
        assert (cron_harness.advance(3599), cron_harness.advance(1)) == (0, 1)

    def test_naive_times(settings):
        settings.USE_TZ = False
        when = datetime(2040, 1, 1, 9)
        result = echo.get_result(echo.using(run_after=when).enqueue().id)
        assert result.task.run_after == when and result.enqueued_at.tzinfo is None

    def test_retries_context_and_signals(cron_harness, cron_clock):
        heard = []
        def hear(signal, sender, task_result, **_):
            heard.append((sender, task_result.status, task_result.attempts))
        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(hear)
        result = flaky.using(priority=1).enqueue(1)
        cron_harness.drain()
        result.refresh()
        assert result.status == "READY" and result.errors[0].exception_class is KeyError
        cron_harness.advance(10)
        result.refresh()
        assert result.return_value == [True, "RUNNING"]
        assert result.last_attempted_at - result.started_at == timedelta(seconds=10)
        states = ("READY", 0), ("RUNNING", 1), ("RUNNING", 2), ("SUCCESSFUL", 2)
        assert heard == [(TaskBackend, *state) for state in states]

    def test_failures(cron_harness, cron_clock, caplog):
        results = flaky.enqueue(9), give_up.enqueue(), no_json.enqueue(), echo.enqueue()
        get_job(results[3].id).cancel()
        for _ in range(4):
            cron_harness.advance(10)
        for result in results:
            result.refresh()
            assert result.status == "FAILED" and result.finished_at
        kinds = [[error.exception_class for error in result.errors] for result in results]
        assert kinds == [[KeyError] * 3, [Fail], [Fail], [JobCancelled]]
        assert "raise KeyError" in results[0].errors[0].traceback
        logged = [one for one in caplog.records if one.name == "django.tasks" and one.levelname == "ERROR"]
        assert [one.exc_info[0] for one in logged] == [Fail, Fail, KeyError]

    @pytest.mark.parametrize(("text", "cause"), [("x", "over 1 MB"), ("", "NaN")])
    def test_a_result_that_cannot_be_stored_is_a_failure(cron_harness, text, cause):
        result = report.enqueue(text, 2_000_000)
        cron_harness.drain()
        result.refresh()
        assert (result.status, result.attempts) == ("FAILED", 1) and cause in result.errors[0].traceback

    def test_async(db, cron_harness):
        Order.objects.create()
        result = async_to_sync(count.aenqueue)()
        cron_harness.drain(raise_errors=True)
        assert async_to_sync(count.aget_result)(result.id).return_value == 1

    def test_options(cron_harness):
        results = bill.enqueue("ada", 5), bill.enqueue(customer="ada")
        assert cron_harness.drain(raise_errors=True) == 2
        assert [bill.get_result(one.id).return_value for one in results] == [5, 0]
        assert get_job(results[0].id).max_attempts == 7

    def test_a_job_can_sleep(cron_harness, cron_clock):
        result = nap.enqueue()
        cron_harness.drain(raise_errors=True)
        assert nap.get_result(result.id).status == "READY"
        cron_harness.advance(60)
        result.refresh()
        assert (result.return_value, result.errors) == ("awake", [])

    def test_a_result_inside_its_transaction(transactional_db, cron_harness):
        with transaction.atomic():
            result = echo.enqueue()
            result.refresh()
            transaction.set_rollback(True)
        with pytest.raises(TaskResultDoesNotExist):
            result.refresh()
"""


def written_for(library, source):
    if library == "django_tasks":
        source = source.replace("InvalidTask,", "InvalidTaskError,")
        source = source.replace(" == pickle.loads(pickle.dumps(result))", "")  # its tasks cannot be pickled
    return source.replace("django.tasks", library)


@pytest.fixture(autouse=True)
def library(request, site):
    name = getattr(request, "param", LIBRARIES[0])
    site.configure("""
        TASKS = {
            "default": {"BACKEND": "pseudocron.django.TaskBackend", "OPTIONS": {"max_attempts": 7}},
            "other": {"BACKEND": "pseudocron.django.TaskBackend", "QUEUES": ["mail"]},
        }
    """)
    site.write("shop/tasks.py", written_for(name, TASKS))
    return name


@pytest.mark.parametrize("library", LIBRARIES, indirect=True)
def test_it_keeps_the_librarys_contract(site, library):
    site.write("test_tasks.py", written_for(library, TESTS))
    assert "12 passed" in site.run("-m", "pytest", "test_tasks.py")


@pytest.mark.skipif(len(LIBRARIES) == 1, reason="needs Django 6")
def test_each_library_gets_its_own_classes_and_signals(site):
    site.script("""
        import sys
        import django.tasks, pseudocron, pytest
        from shop.tasks import echo

        assert "django_tasks" not in sys.modules
        import django_tasks.signals

        @django_tasks.task(takes_context=True)
        def other(context):
            assert type(context) is django_tasks.TaskContext

        heard = []
        for library in django.tasks, django_tasks:
            def hear(task_result, library=library, **_):
                heard.append((library, task_result))
            for name in "task_enqueued", "task_started", "task_finished":
                getattr(library.signals, name).connect(hear, weak=False)
            with pytest.raises(library.exceptions.TaskResultDoesNotExist):
                library.default_task_backend.get_result("nothing")
        echo.enqueue(), other.enqueue()
        assert pseudocron.run_due() == 2
        for library, task in (django.tasks, echo), (django_tasks, other):
            results = [result for hearer, result in heard if hearer is library]
            assert [(type(one), one.task) for one in results] == [(library.TaskResult, task)] * 3
            assert results[2].status is library.TaskResultStatus.SUCCESSFUL
    """)


def test_the_site_runs_a_task_with_no_worker(site, postgres, library):
    site.use_database(postgres)
    site.write(
        "blog/tasks.py",
        f"""
        from django.dispatch import receiver
        from {library}.signals import task_finished

        @receiver(task_finished)
        def finished(task_result, **_):
            note(f"{{task_result.id}} {{task_result.args}} {{task_result.return_value}}")
        """,
    )
    id = site.script("from shop.tasks import bill; print(bill.enqueue('ada', 5).id)").split()[-1]
    site.serve().request()
    wait_for(lambda: site.project.notes() == [f"{id} ['ada', 5] 5"])


def test_async_tasks_share_a_loop_and_take_no_thread(site):
    site.configure("PSEUDOCRON = {'threads': 1, 'async_jobs': 10}")
    site.script("""
        import pseudocron
        from shop.tasks import meet

        results = [meet.enqueue() for _ in range(6)]
        assert pseudocron.run_due() == 6
        assert [meet.get_result(one.id).return_value for one in results] == [1] * 6
    """)


def test_a_task_is_found_where_it_was_never_imported(site, library):
    site.write("blog/rare.py", f"from {library} import task\n@task\ndef rare(): pass")
    id = site.script("from blog.rare import rare; print(rare.enqueue().id)").split()[-1]
    site.script(f"""
        from {library} import default_task_backend

        assert default_task_backend.get_result("{id}").task.module_path == "blog.rare.rare"
    """)
    site.script("import pseudocron; assert pseudocron.run_due() == 1")


def test_checks(site, library):
    site.write("shop/tasks.py", "")
    site.write("blog/models.py", f"import {library}.checks")
    site.configure("INSTALLED_APPS.remove('pseudocron.django'); TASKS['other']['OPTIONS'] = {'timeot': 1}")
    output = site.manage("check", code=1)
    assert "pseudocron.E003" in output and "(pseudocron.E004) TASKS['other']" in output
