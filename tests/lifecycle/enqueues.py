"""What the manual says a debounced enqueue does."""

from math import inf

from tests.lifecycle.job import args_and_options, modelled
from tests.lifecycle.world import TASKS

KEY = "debounced"


def enqueue_debounced(world, account, options, debounce):
    model, task = world.model, TASKS[0]
    options = {name: value for name, value in options.items() if name != "delay"} | {"unique": KEY}
    delay, longest = debounce if isinstance(debounce, tuple) else (debounce, inf)
    holder = model.holder(task, KEY)
    args, given = args_and_options(account, options)
    stored = world.cron.add_task_to_queue(task, args, debounce=debounce, **given)
    new = modelled(model, stored.id, task, account, options | {"delay": delay})
    new.debounced, new.debounce_until = True, world.clock() + longest

    holder_is_going = holder and (holder.state != "waiting" or holder.wait)
    if holder and not holder_is_going and not holder.has_run:
        assert (stored.duplicate, stored.id) == (True, holder.id), f"An enqueue did not change {holder}"
        _merge(holder, new, account)
        return
    assert not stored.duplicate, f"An enqueue was merged into {holder}"
    if holder_is_going:
        new.parents, new.run_if = [holder], "ended"
    elif holder:
        model.move(holder, "cancelled")
    model.add(new)


def _merge(holder, new, account):
    if holder.debounce_until == inf:
        holder.debounce_until = new.debounce_until
    holder.due = min(new.due, holder.debounce_until)
    holder.account, holder.queue, holder.priority = account, new.queue, new.priority
    holder.max_attempts, holder.expires = new.max_attempts, new.expires
    holder.cost, holder.tags, holder.meta = new.cost, new.tags, new.meta
