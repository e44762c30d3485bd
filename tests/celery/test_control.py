import pytest
from celery import exceptions, signals

from pseudocron import find_jobs
from pseudocron.testing import Harness


@pytest.fixture
def revoked(connect):
    found = []
    connect(signals.task_revoked, lambda request, terminated, **_: found.append((request.args, terminated)))
    return found


def test_revoking_cancels_the_job(cron, app, add, revoked):
    result = add.delay(1, 2)
    result.revoke()
    assert (result.state, cron.find_jobs(name="add")[0].state) == ("REVOKED", "cancelled")
    Harness(cron).drain()
    assert revoked == [([1, 2], False)]
    with pytest.raises(exceptions.TaskRevokedError):
        app.AsyncResult(result.id).get()


def test_a_link_of_a_chain_can_be_revoked_before_it_is_sent(jobs, add, revoked):
    result = (add.s(1, 2) | add.s(3))()
    result.revoke()
    jobs.drain()
    assert (result.parent.state, result.state, revoked) == ("SUCCESS", "REVOKED", [([3, 3], False)])


def test_revoking_leaves_a_finished_task_alone(jobs, app, add):
    result = add.delay(1, 2)
    jobs.drain()
    result.revoke()
    assert app.AsyncResult(result.id).get() == 3


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_a_job_that_a_person_ends_is_revoked(jobs, add, revoked, action):
    result = add.delay(1, 2)
    getattr(find_jobs()[0], action)()
    jobs.drain()
    assert (result.state, revoked) == ("REVOKED", [([1, 2], False)])


def test_a_cancelled_job_that_is_retried_at_once_is_not_revoked(jobs, add, revoked):
    result = add.delay(1, 2)
    find_jobs()[0].cancel().retry()
    jobs.drain()
    assert (result.get(), revoked) == (3, [])


@pytest.mark.parametrize(("terminate", "reached"), [(False, ["end"]), (True, [])])
def test_a_running_task_goes_on_unless_terminated_but_is_not_retried(jobs, app, ran, terminate, reached):
    @app.task(bind=True)
    def work(self):
        app.control.revoke(self.request.id, terminate=terminate)
        self.update_state(state="PROGRESS")
        ran.append("end")
        raise self.retry(countdown=0)

    result = work.delay()
    jobs.drain()
    assert (ran, result.state, find_jobs(name="work")[0].state) == (reached, "REVOKED", "cancelled")


def test_inspect_answers_from_the_store(jobs, app, define, add, ran):
    inspect = app.control.inspect()
    look = define("look", lambda: ran.extend(*inspect.active().values()))
    first, now, later = look.delay(), add.delay(1, 2), add.apply_async((3, 4), countdown=60)
    [reserved], [[scheduled]] = inspect.reserved().values(), inspect.scheduled().values()
    assert [one["id"] for one in reserved] == [first.id, now.id]
    assert (scheduled["request"]["id"], scheduled["request"]["args"]) == (later.id, [3, 4])
    assert [found[later.id][0] for found in inspect.query_task(later.id).values()] == ["scheduled"]
    assert list(inspect.registered().values()) == [["add", "look"]]
    assert list(app.control.ping()[0].values()) == [{"ok": "pong"}]
    jobs.drain()
    assert [one["name"] for one in ran] == ["look"]
