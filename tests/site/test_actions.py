import pytest

from pseudocron import InvalidInput, add_action, add_filter, apply_filters, do_action, on, remove_action


def test_actions_run_by_priority_then_in_the_order_added():
    calls = []
    for label, priority in (("late", 20), ("first", 10), ("second", 10), ("early", -1)):
        on("saved", priority)(lambda *args, label=label: calls.append((label, *args)))
    do_action("saved", 1, 2)
    do_action("nobody listens")
    assert calls == [(label, 1, 2) for label in ("early", "first", "second", "late")]


def test_a_callback_is_added_once_and_can_be_removed():
    calls = []
    add_action("saved", calls.append)
    add_action("saved", calls.append)
    do_action("saved", 1)
    assert [remove_action("saved", calls.append, *priority) for priority in ([5], [], [])] == [
        False,
        True,
        False,
    ]
    do_action("saved", 2)
    assert calls == [1]


def test_filters_pass_a_value_along():
    async def shout(text, suffix):
        return text.upper()

    add_filter("title", lambda text, suffix: text + suffix, 20)
    add_filter("title", shout)
    assert (apply_filters("title", "hi", "x"), apply_filters("other", "hi")) == ("HIx", "hi")


def test_mistakes_are_named():
    for call, cause in (
        (lambda: on(print), "name of a hook"),
        (lambda: on(""), "empty"),
        (lambda: add_action("saved", "print"), "callable"),
        (lambda: add_action("saved", print, "high"), "priority"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            call()
