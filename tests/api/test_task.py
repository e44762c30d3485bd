"""Functions and methods as tasks."""

import asyncio
import functools
import subprocess
import sys
import textwrap
from datetime import timedelta
from pathlib import Path

import pytest
from flask import Flask

import pseudocron
from pseudocron import (
    InvalidInput,
    PseudoCron,
    add_task_to_queue,
    current_job,
    do_action,
    find_jobs,
    on,
    recurring,
    run_due,
    task,
)
from pseudocron.testing import Harness


@pytest.fixture
def send():
    @task(queue="mail", priority=3)
    def send(to: str, subject: str | None = None, *, copies: int = 1) -> str:
        """Send a mail."""
        return f"{copies} to {to}: {subject}"

    return send


def test_calling_runs_it_and_enqueueing_stores_it(local_cron, send):
    assert (send("ada"), send.__doc__, find_jobs()) == ("1 to ada: None", "Send a mail.", [])
    job = send.enqueue("ada", "hi", copies=2)
    assert (job.name, job.queue, job.priority) == ("send", "mail", 3)
    assert job.args == {"to": "ada", "subject": "hi", "copies": 2}
    run_due()
    assert job.wait(1).result == "2 to ada: hi"


def test_using_sets_options_and_leaves_the_task_alone(local_cron, clock, send):
    job = send.using(priority=-1).using(delay=60).enqueue(to="ada")
    assert (job.priority, job.run_at) == (-1, clock.now + timedelta(minutes=1))
    assert send.enqueue(to="ada").priority == 3
    with pytest.raises(InvalidInput, match="dealy"):
        send.using(dealy=1)


def test_a_task_is_a_hook_like_any_other(local_cron, send):
    good, bad = add_task_to_queue("send", {"to": "ada"}), add_task_to_queue("send", ["ada"])
    run_due()
    assert (good.refresh().state, bad.refresh().state) == ("done", "failed")


def test_many_at_once(local_cron, send):
    assert len(send.enqueue_many({"to": str(n)} for n in range(3))) == 3
    with pytest.raises(InvalidInput, match=r"\[1\].*'to'"):
        send.enqueue_many([{"to": "ada"}, {}])
    assert run_due() == 3


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "missing a required argument: 'to'"),
        ((), {"to": "a", "cc": "b"}, "'cc'"),
        (("a", "b", 3), {}, "too many"),
        (("a",), {"to": "a"}, "multiple values"),
        ((), {"to": 7}, "to must be str, not int"),
    ],
)
def test_the_call_is_checked_against_the_signature(local_cron, send, args, kwargs, cause):
    with pytest.raises(TypeError, match=cause):
        send.enqueue(*args, **kwargs)
    assert find_jobs() == []


def test_declarations_that_cannot_work_are_refused(send):
    def generator():
        yield

    for function, cause in ((lambda *to: None, "by name"), (generator, "generator"), ("name", "name=")):
        with pytest.raises(InvalidInput, match=cause):
            task(function)
    with pytest.raises(InvalidInput, match="already a task named 'send'"):
        task(name="send")(lambda: None)


def test_an_app_factory_may_declare_its_task_for_each_app():
    calls = []

    def create_app(label):
        app = Flask(label)
        app.testing = True
        cron = PseudoCron(app)

        @task
        def hello():
            calls.append(label)

        return cron

    create_app("first")
    cron = create_app("second")
    cron.add_task_to_queue("hello")
    assert (cron.run_due(), calls) == (1, ["second"])


def test_async_handlers(local_cron):
    @task(backoff=0)
    async def fetch(n: int):
        await asyncio.sleep(0)
        assert current_job().attempt == 2
        return n + 1

    job = fetch.enqueue(1)
    assert (run_due(), job.refresh().result) == (2, 2)


def test_mypy_checks_enqueue_against_the_signature(tmp_path):
    source = textwrap.dedent("""\
        from pseudocron import PseudoCron, add_task_to_queue, task
        @task
        def send(to: str) -> int: return 1
        @task(max_attempts=3)
        def ship(order: int) -> None: ...
        count: int = send(to="ada")
        job_id: str = ship.using(delay=5).enqueue(order=1).id
        PseudoCron().add_task_to_queue("send", priority=1)
        send.enqueue(to=7)  # wrong
        ship.using(priority=1).enqueue()  # wrong
        ship.using(dealy=1)  # wrong
        add_task_to_queue("send", priority="high")  # wrong
    """)
    (tmp_path / "user.py").write_text(source)
    root = Path(pseudocron.__file__).parent.parent
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(source.splitlines(), 1) if "# wrong" in line}, report


def session_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def session_by_name(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session="session", **kwargs)

    return wrapper


def session_spelled_out(function):
    @functools.wraps(function)
    def wrapper(order):
        return function("session", order)

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        session_first(lambda session, order: [session, order]),
        session_by_name(lambda order, session: [session, order]),
        session_spelled_out(lambda session, order: [session, order]),
    ],
)
def test_a_decorator_may_supply_an_argument(local_cron, function):
    archive = task(name="archive")(function)
    jobs = [archive.enqueue(7), archive.enqueue(order=7), *archive.enqueue_many([{"order": 7}])]
    run_due()
    assert [job.refresh().result for job in jobs] == [archive(7)] * 3 == [["session", 7]] * 3
    with pytest.raises(InvalidInput, match=r"archive\(\)"):
        archive.enqueue(odrer=7)


def test_a_decorator_may_supply_a_schedules_argument(local_cron):
    ran = []
    recurring(60)(session_first(lambda session: ran.append(session)))
    Harness(local_cron).advance(60)
    assert ran == ["session"]


def test_a_decorated_function_is_still_stored_by_name_and_checked(local_cron):
    @task
    @functools.cache
    def double(n: int):
        return 2 * n

    assert double.enqueue(4).args == {"n": 4}
    with pytest.raises(InvalidInput, match="n must be int"):
        double.enqueue("4")


@pytest.mark.parametrize("register", [task, recurring(60), on("my_execute_task_send")])
def test_a_method_that_no_job_could_call_is_refused(register):
    class Mailer:
        def send(self, to="everyone"): ...

        def post(cls, to="everyone"): ...

    for method in (Mailer.send, Mailer.post, classmethod(Mailer.post), session_first(Mailer.send)):
        with pytest.raises(InvalidInput, match="method"):
            register(method)


def test_static_and_bound_methods_work(local_cron):
    class Mailer:
        @staticmethod
        @task
        def mail(to="everyone"):
            return to

        @classmethod
        def post(cls, to="everyone"):
            return to

        def send(self, to="everyone"):
            return to

    jobs = [one.enqueue("ada") for one in (Mailer().mail, task(Mailer.post), task(Mailer().send))]
    run_due()
    assert [job.refresh().result for job in jobs] == ["ada"] * 3


def test_an_action_may_pass_a_method_its_object():
    class Order:
        @on("paid")
        def ship(self):
            self.shipped = True

    order = Order()
    do_action("paid", order)
    assert order.shipped


@pytest.mark.parametrize("many", [{"n": 1}, [1], ["ab"], None])
def test_enqueue_many_refuses_anything_but_dicts(local_cron, many):
    with pytest.raises(InvalidInput, match="many_args"):
        task(name="work")(lambda n: n).enqueue_many(many)
