"""Transactions that move jobs, and with them free keys and slots and tell dependants."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from pseudocron.jobs import aborts, children, dependencies, outcomes, unique
from pseudocron.jobs.limits import Limits
from pseudocron.jobs.transitions import Change
from pseudocron.model.record import Record
from pseudocron.site.site import Site
from pseudocron.stores.protocol import Store
from pseudocron.stores.transaction import until_committed

Result = TypeVar("Result")


def change_jobs(site: Site, work: Callable[[Change], Result], known: Iterable[Record] = ()) -> Result:
    """Like `transact`. Whatever follows from the moves that `work` makes is part of the same write."""
    result, cancelled = commit_change(site.store, site.now, work, known)
    if cancelled:
        site.announce_cancelled(cancelled)
    return result


def change_for_app(
    site: Site, work: Callable[[Change], Result], then: Callable[[], None] = lambda: None
) -> Result:
    """Like `change_jobs`, for a call by the app, so it follows the app's transaction. Wakes the runners."""

    def noting_changes(change: Change) -> tuple[Result, bool]:
        return work(change), change.has_changes

    def committed(outcome: tuple[tuple[Result, bool], list[Record]]) -> None:
        (_, changed), cancelled = outcome
        if cancelled:
            site.announce_cancelled(cancelled)
        if changed:
            then()
            site.notifier.notify()

    (result, _), _ = site.write_for_app(
        lambda store: commit_change(store, site.now, noting_changes), committed
    )
    return result


def commit_change(
    store: Store, clock: Callable[[], int], work: Callable[[Change], Result], known: Iterable[Record] = ()
) -> tuple[Result, list[Record]]:
    """Returns the result of `work`, and the jobs that were cancelled."""

    def with_effects(change: Change) -> tuple[Result, list[Record]]:
        result = work(change)
        _apply_effects(change)
        return result, change.cancelled

    return until_committed(
        with_effects, Change(store, clock(), known), lambda: Change(store, clock(), repeat=True)
    )


def _apply_effects(change: Change) -> None:
    # In this order, since all but the last three may make moves of their own.
    if change.requeued_debounced:
        unique.drop_superseded(change, change.requeued_debounced)
    if change.parent_news and not change.moved_edges:
        news, change.parent_news = change.parent_news, {}
        dependencies.tell_dependants(change, news)
    if change.parent_news:
        dependencies.tell_later(change, change.parent_news)  # so that one write does not follow a whole chain
    while change.ended_children:  # a parent may itself be a child
        ended, change.ended_children = change.ended_children, {}
        children.tell_parents(change, ended)
    if change.orphans:
        children.cancel_later(change, change.orphans)
    if change.freed_slots:
        Limits(change).save()
    if change.freed_keys:
        unique.free(change, change.freed_keys)
    if change.expiries:
        outcomes.update_expiries(change, change.expiries)
    if change.aborted:
        aborts.follow(change)
