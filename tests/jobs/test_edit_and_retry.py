"""`job.retry(args=)`."""

import pytest

from pseudocron import Fail, InvalidInput, WrongState, current_job, get_job, task


@pytest.fixture
def send(ran):
    @task
    def send(to: str, copies: int = 1):
        current_job().step("render", ran.append, "rendered")
        if "@" not in to:
            raise Fail("no such address")
        return to, copies

    return send


def test_the_job_runs_with_the_new_args_and_keeps_its_steps(jobs, send, ran):
    job = send.enqueue("ada.example.com", 2)
    jobs.drain()
    assert job.retry(args={"to": "ada@example.com"}).args == {"to": "ada@example.com"}
    jobs.drain()
    assert (get_job(job.id).result, ran) == (["ada@example.com", 1], ["rendered"])


@pytest.mark.parametrize(
    ("args", "cause"), [({"too": "a@b"}, "to"), ({"to": "a@b", "copies": "two"}, "copies"), ("a@b", "args")]
)
def test_args_that_do_not_fit_change_nothing(local_jobs, send, args, cause):
    job = send.enqueue("ada")
    local_jobs.drain()
    with pytest.raises(InvalidInput, match=cause):
        job.retry(args=args)
    assert (job.refresh().state, job.args) == ("failed", {"to": "ada"})


def test_a_job_that_has_not_failed_keeps_its_args(local_jobs, send):
    job = send.enqueue("ada")
    with pytest.raises(WrongState):
        job.retry(args={"to": "a@b"})
    assert get_job(job.id).args == {"to": "ada"}
