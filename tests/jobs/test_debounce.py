"""Of enqueues that come close together, the newest runs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from pseudocron import InvalidInput, NeedsReview, PseudoCron, add_action, current_job
from pseudocron.jobs.pruning import prune
from tests.support.crew import Crew, note, work
from tests.support.spying import all_records
from tests.support.waiting import wait_for


@pytest.fixture
def seen():
    return []


@pytest.fixture
def during():
    """What the next runs do, one function each."""
    return []


@pytest.fixture
def reindex(declare, seen, during):
    @declare(backoff=600)
    def reindex(text):
        if during:
            during.pop(0)()
        seen.append(text)

    return reindex


def test_the_newest_args_run_once_after_the_last_enqueue(local_cron, local_jobs, reindex, seen):
    edit, long = reindex.using(unique=7, debounce=30), "x" * 1000
    first = edit.enqueue("a")
    for text in long, "b", long + "y":
        assert local_jobs.advance(20) == 0
        job = edit.using(meta={"text": text[0]}).enqueue(text)
        assert (job, job.duplicate, job.args) == (first, True, {"text": text})
    assert (local_jobs.advance(29), local_jobs.advance(1)) == (0, 1)
    assert (seen, local_cron.find_jobs(), first.refresh().meta) == ([long + "y"], [first], {"text": "x"})
    list(prune(local_cron.runtime, keep=0))
    assert [
        one.key for one in all_records(local_cron) if one.key.startswith(("job", "value", "unique", "tag"))
    ] == []


def test_the_longest_wait_counts_from_the_first_enqueue(local_jobs, reindex, seen):
    for n in range(7):
        reindex.using(unique=7, debounce=(30, 60)).enqueue(n)
        local_jobs.advance(20)
    assert seen == [2, 5]


def test_enqueues_during_a_run_give_one_more(local_cron, local_jobs, reindex, seen, during):
    edit = reindex.using(unique=7, debounce=30)
    during.append(lambda: [edit.enqueue(text) for text in "bcd"])
    edit.enqueue("a")
    assert (
        local_jobs.advance(30),
        local_jobs.advance(29),
        local_jobs.advance(1),
        local_jobs.advance(999),
    ) == (1, 0, 1, 0)
    assert seen == ["a", "d"]
    assert [job.state for job in local_cron.find_jobs()] == ["done", "done"]


@pytest.mark.parametrize("when", ["during", "after"])
def test_newer_args_do_not_wait_for_the_retries_of_older_ones(local_jobs, reindex, seen, during, when):
    edit = reindex.using(unique=7, debounce=30)

    def fail():
        if when == "during":
            edit.enqueue("new")
        raise OSError

    during.append(fail)
    old = edit.enqueue("old")
    local_jobs.advance(30)
    if when == "after":
        edit.enqueue("new")
    local_jobs.advance(30)
    assert seen == ["new"]
    assert local_jobs.advance(9999) == 0
    assert "Superseded" in old.refresh().error


def test_newer_args_follow_a_job_that_sleeps_or_is_in_review(local_jobs, reindex, seen, during):
    def ask():
        raise NeedsReview

    edit = reindex.using(unique=7, debounce=1)
    during += [lambda: current_job().sleep("nap", 60), ask]
    old = edit.enqueue("old")
    for text in "b", "c":
        local_jobs.advance(40)
        edit.enqueue(text)
    local_jobs.advance(40)
    edit.enqueue("d")
    assert local_jobs.advance(40) == 0
    old.approve()
    local_jobs.drain()
    assert seen == ["old", "d"]


def test_expiry_and_a_limits_key_follow_the_newest_enqueue(local_jobs, declare, seen):
    @declare(rate=(1, 3600), rate_key="who", expires=100)
    def mail(who):
        seen.append(who)

    mail.enqueue("ann")
    edit = mail.using(unique=1, debounce=10)
    edit.enqueue("ann")
    local_jobs.advance(10)
    local_jobs.advance(95)
    edit.enqueue("bob")
    local_jobs.advance(10)
    assert seen == ["ann", "bob"]


def test_racing_enqueues_leave_one_job(cron, jobs, reindex):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(reindex.using(unique=7, debounce=30).enqueue, range(20)))
    assert cron.find_jobs() == list(set(found))
    assert [job.duplicate for job in found].count(False) == jobs.advance(30) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"unique": None},
        {"delay": 1},
        {"after": []},
        {"debounce": (30, 5)},
        {"debounce": "x"},
        {"debounce": -1},
    ],
)
def test_bad_options_are_refused(local_cron, reindex, options):
    with pytest.raises(InvalidInput, match="debounce"):
        reindex.using(**{"unique": 1, "debounce": 30, **options}).enqueue("a")


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_the_key_returns_to_a_job_whose_follow_up_is_dropped(local_jobs, declare, seen, action):
    @declare()
    def publish(text):
        if text == "old":
            current_job().sleep("review", 100)
        seen.append(text)

    edit = publish.using(unique=7, debounce=10)
    edit.enqueue("old")
    local_jobs.advance(10)
    getattr(edit.enqueue("dropped"), action)()
    edit.enqueue("new")
    local_jobs.advance(10)
    local_jobs.advance(100)
    assert seen == ["old", "new"]


def test_a_woken_job_that_is_handed_back_is_not_superseded(local_cron, local_jobs, declare, seen):
    @declare(rate=(2, 1000), rate_key="account")
    def publish(account, text=None):
        if text == "old":
            current_job().sleep("review", 50)
        if text:
            seen.append(text)

    edit = publish.using(unique=7, debounce=10)
    edit.enqueue("c", "old")
    local_jobs.advance(10)
    edit.enqueue("d", "new")
    # After a claim that meets a full key, the next takes extra jobs.
    for account in "aaab":
        publish.using(delay=40).enqueue(account)
    local_cron.runtime.clock.advance(50)
    local_jobs.drain()
    assert seen == ["old", "new"]


def index_page(args):
    note(f"start {args['page']} {args['version']}")
    note(f"end {args['page']} {args['version']}")


def with_pages():
    add_action("my_execute_task_index_page", index_page)


def edit(cron, editor):
    for version in range(15):
        for page in "shared", editor:
            cron.add_task_to_queue("index_page", {"page": page, "version": version}, unique=page, debounce=0)


def test_debounce_holds_while_processes_race(address, tmp_path):
    with Crew(tmp_path, with_pages, **address.settings) as crew:
        queue = PseudoCron(produce_only=True, **address.settings)
        crew.start(work), crew.start(work)
        wait_for(lambda: len(crew.notes("ready")) == 2)
        for editor in [crew.start(edit, name) for name in ("ann", "bob")]:
            editor.join(60)
            assert editor.exitcode == 0, crew.output
        wait_for(lambda: {job.state for job in queue.find_jobs(limit=200)} == {"done"})
        for page in "shared", "ann", "bob":
            wait_for(
                lambda page=page: [line for line in crew.notes() if page in line][-1] == f"end {page} 14"
            )
            words = [line.split()[0] for line in crew.notes() if page in line]
            assert all(one != following for one, following in pairwise(words))  # no two runs overlapped


def test_a_new_dependant_does_not_cancel_an_approved_job(local_jobs, declare):
    @declare()
    def check():
        if not current_job().approval:
            raise NeedsReview("look")

    first = check.using(unique=1, debounce=5).enqueue()
    local_jobs.advance(5)
    check.using(unique=1, debounce=5).enqueue()
    local_jobs.drain()
    first.approve()
    declare(name="after")(lambda: None).using(after=first).enqueue()
    local_jobs.drain()
    assert first.refresh().state == "done"
