"""A handler is registered once, and never replaces another in silence."""

import functools
import gc
import random
import runpy

import pytest
from flask import Flask

from pseudocron import (
    InvalidInput,
    PseudoCron,
    SettingsError,
    add_action,
    add_filter,
    apply_filters,
    around_job,
    do_action,
    on,
    recurring,
    run_due,
    task,
)
from pseudocron.site.registry import Origins, origins, registry
from pseudocron.site.signals import Signal
from pseudocron.testing import Harness


@pytest.fixture(autouse=True)
def _no_app_yet(monkeypatch):
    for name, value in vars(Origins()).items():
        monkeypatch.setattr(origins, name, value)


def new_app():
    app = Flask(__name__)
    app.testing = True
    return app


def timed(function):
    def inner(*args, **kwargs):
        return function(*args, **kwargs)

    return inner


class Notifier:
    def __init__(self, ran, label):
        self.ran, self.label = ran, label

    def __call__(self):
        self.ran.append(self.label)

    def send(self):
        self()


WAYS = {
    "on": lambda note: on("saved")(lambda: note()),
    "without wraps": lambda note: on("saved")(timed(lambda: note())),
    "function": lambda note: add_action("saved", lambda: note()),
    "method": lambda note: add_action("saved", note.send),
    "partial": lambda note: add_action("saved", functools.partial(Notifier.send, note)),
    "object": lambda note: add_action("saved", note),
}


@pytest.mark.parametrize("set_up", ["before", "after", "by the caller"])
@pytest.mark.parametrize("way", WAYS)
def test_a_factory_replaces_its_own_callbacks_and_keeps_their_order(way, set_up):
    ran = []

    def create_app(name):
        app = new_app()
        if set_up == "before":
            PseudoCron(app)
        for number in "12":
            WAYS[way](Notifier(ran, name + number))
        if set_up == "after":
            PseudoCron(app)
        return app

    first = create_app("a")
    if set_up == "by the caller":
        PseudoCron(first)
    for name in "bc":
        app = create_app(name)
        if set_up == "by the caller":
            PseudoCron(app)
        do_action("saved")
    assert ran == ["b1", "b2", "c1", "c2"]


@pytest.mark.parametrize("way", WAYS)
def test_a_helper_used_before_and_after_set_up_keeps_both(way):
    ran = []
    WAYS[way](Notifier(ran, "mail"))
    PseudoCron(new_app())
    WAYS[way](Notifier(ran, "chat"))
    do_action("saved")
    assert ran == ["mail", "chat"]


def test_a_factory_may_add_filters_schedules_and_one_function_twice():
    ran = []

    def create_app(name):
        app = new_app()
        add_filter("title", lambda text: text + name)

        @on("saved", 5)
        @on("saved", 20)
        @recurring(60)
        def note():
            ran.append(name)

        return PseudoCron(app)

    create_app("a")
    Harness(create_app("b")).advance(60)
    do_action("saved")
    assert (apply_filters("title", ""), ran) == ("b", ["b", "b", "b"])


def test_handlers_that_are_declared_apart_from_each_set_up_replace_themselves():
    def declare(name):
        task(name="hello")(lambda: name)

    PseudoCron(new_app()).close()
    declare("first")
    cron = PseudoCron(new_app())
    declare("second")
    job = cron.add_task_to_queue("hello")
    assert (cron.run_due(), job.refresh().result) == (1, "second")


def test_functions_behind_a_decorator_without_wraps_are_told_apart():
    ran, decorator = [], timed
    PseudoCron(new_app()).close()
    on("saved")(decorator(lambda: ran.append("welcome")))
    recurring(60)(decorator(lambda: ran.append("backup")))
    cron = PseudoCron(new_app())
    on("saved")(decorator(lambda: ran.append("invoice")))
    with pytest.raises(InvalidInput, match="already a schedule"):
        recurring(60)(decorator(lambda: None))
    recurring(61, name="report")(decorator(lambda: ran.append("report")))
    Harness(cron).advance(61)
    do_action("saved")
    assert sorted(ran) == ["backup", "invoice", "report", "welcome"]


def test_they_are_told_apart_when_one_helper_registers_both():
    def listen(function):
        on("saved")(timed(function))

    ran = []
    PseudoCron(new_app())
    listen(lambda: ran.append("welcome"))
    PseudoCron(new_app())
    listen(lambda: ran.append("invoice"))
    do_action("saved")
    assert ran == ["welcome", "invoice"]


def test_adding_a_callback_again_keeps_its_place_and_options(local_cron):
    ran = []
    add_action("my_execute_task_save", ran.append, queue="slow")
    add_action("my_execute_task_save", lambda args: ran.append("second"))
    add_action("my_execute_task_save", ran.append)
    assert local_cron.add_task_to_queue("save", "first").queue == "slow"
    assert (run_due(), ran) == (1, ["first", "second"])


@pytest.mark.parametrize("names", [("web", "shop.web"), ("shop.web", "web"), ("__mp_main__", "web")])
def test_a_file_loaded_under_two_names_registers_once(local_cron, tmp_path, names):
    (tmp_path / "web.py").write_text(
        "from pseudocron import add_action, current_job, recurring\n"
        "add_action('saved', lambda: ran.append('saved'))\n"
        "@recurring(60)\n"
        "def digest(): ran.append(current_job().name)\n"
    )
    ran = []
    for name in names:
        runpy.run_path(str(tmp_path / "web.py"), {"ran": ran}, name)
    Harness(local_cron).advance(60)
    do_action("saved")
    assert ran == ["web.digest", "saved"]


def test_a_receiver_outlives_its_factory_and_is_replaced_by_its_next_self():
    signal, heard = Signal("job-failed"), []

    def create_app(name):
        PseudoCron(new_app())
        signal.connect(lambda sender: heard.append(name))

    for name in "ab":
        create_app(name)
        gc.collect()
        signal.send(None)
    assert heard == ["a", "b"]


@pytest.mark.parametrize("seed", range(20))
def test_every_call_of_a_factory_leaves_what_its_first_call_did(seed):
    """The labels too, since a retry in another process skips callbacks by their labels."""
    choose, ran = random.Random(seed), []
    ways = [*WAYS.values(), lambda note: add_action("saved", ran.reverse)]  # the same one at each call
    plan = choose.choices(ways, k=choose.randint(1, 8))
    early = choose.sample(ways, k=choose.randint(0, len(ways)))

    def create_app(name):
        def register(before):
            for number, way in enumerate(plan):
                if (way in early) == before:
                    way(Notifier(ran, (name, number)))

        register(before=True)
        PseudoCron(new_app())
        register(before=False)
        ran.clear()
        do_action("saved")
        assert {by for by, _ in ran} <= {name}
        return [number for _, number in ran], [one.label for one in registry.callbacks("saved")]

    first = create_app("a")
    for name in "bcd":
        numbers, labels = create_app(name)
        assert (numbers, sorted(labels)) == (first[0], sorted(first[1]))


def test_a_replacement_is_reported_once_if_it_could_have_been_another_callback(caplog):
    for name in "abc":
        PseudoCron(new_app())
        add_action("saved", Notifier([], name).send)
        add_action("saved", lambda: None)
    (record,) = [one for one in caplog.records if one.levelname == "WARNING"]
    assert "Notifier.send was registered again" in record.message


def test_a_factory_that_uses_one_helper_on_both_sides_of_its_set_up_is_refused():
    def create_app():
        add_action("saved", Notifier([], "mail").send)
        PseudoCron(new_app())
        add_action("saved", Notifier([], "chat").send)

    create_app()
    with pytest.raises(InvalidInput, match=r"Notifier.send.*Register them all after"):
        create_app()


def test_an_instance_that_is_given_its_app_later_counts_as_one_app(sqlite_address):
    ran, cron = [], PseudoCron(**sqlite_address.settings)
    add_action("saved", Notifier(ran, "mail").send)
    cron.init_app(new_app())
    add_action("saved", Notifier(ran, "chat").send)
    do_action("saved")
    assert ran == ["mail", "chat"]


def test_other_classes_priorities_and_columns_make_other_callbacks():
    class Pager(Notifier):
        pass

    ran = []
    left, right = (lambda: ran.append("left")), (lambda: ran.append("right"))
    mail, late, pager = Notifier(ran, "mail"), Notifier(ran, "late"), Pager(ran, "pager")
    for arguments in [mail.send], [late.send, 20], [pager.send], [left], [right]:
        PseudoCron(new_app())
        add_action("saved", *arguments)
    do_action("saved")
    assert ran == ["mail", "pager", "left", "right", "late"]


@pytest.mark.parametrize("set_up_first", [True, False])
def test_a_factorys_task_wrappers_and_receivers_each_run_once(set_up_first):
    signal, ran = Signal("job-failed"), []

    def create_app(name):
        cron = PseudoCron(new_app()) if set_up_first else None
        for number in "12":

            @around_job
            def wrapper(job, label=name + number):
                ran.append(label)
                yield

            signal.connect(lambda sender, label=name + number: ran.append(label))
        task(name="hello")(lambda: ran.append(name))
        return cron or PseudoCron(new_app())

    for name in "abc":
        cron = create_app(name)
        ran.clear()
        cron.add_task_to_queue("hello")
        cron.run_due()
        signal.send(None)
        assert [*ran[:3], *sorted(ran[3:])] == [name + end for end in ("1", "2", "", "1", "2")]


def test_backoff_and_concurrency_key_may_be_async(local_cron, clock):
    async def backoff(attempt):
        return 77

    async def customer(args):
        keys.append(args["order"])
        return args["order"]

    @task(backoff=backoff, concurrency_key=customer)
    def ship(order):
        raise OSError

    keys, job = [], ship.enqueue(7)
    run_due()
    assert (set(keys), job.refresh().run_at.timestamp()) == ({7}, clock() + 77)


@pytest.mark.parametrize(("allowed", "status"), [(True, 200), (False, 403)])
def test_dashboard_auth_may_return_a_coroutine(allowed, status):
    async def may_operate(answer):
        return answer

    app = new_app()
    PseudoCron(app, dashboard_auth=lambda: may_operate(allowed))
    assert app.test_client().get("/_pseudocron/").status_code == status


def test_an_async_clock_is_refused():
    async def clock():
        return 0

    with pytest.raises(SettingsError, match=r"clock.*async def"):
        PseudoCron(new_app(), clock=clock)
