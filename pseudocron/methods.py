"""The methods of PseudoCron that act on its store. The module-level functions are these too."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pseudocron.api import jobs, queue, task
from pseudocron.api.async_sessions import enqueue_twin
from pseudocron.context import current_runtime, in_transactions_thread
from pseudocron.runtime import Runtime
from pseudocron.util.coroutines import in_own_thread, twin
from pseudocron.wordpress import events, locks, options

Params = ParamSpec("Params")
Result = TypeVar("Result")


def as_method(
    function: Callable[Concatenate[Runtime, Params], Result],
) -> Callable[Concatenate[Any, Params], Result]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        return function(self.runtime, *args, **kwargs)

    return method


class StoreMethods:
    add_task_to_queue = as_method(queue.add_task_to_queue)
    add_tasks_to_queue = as_method(queue.add_tasks_to_queue)
    publish_task = as_method(queue.publish_task)
    schedule_task = as_method(task.schedule_task)
    unschedule_task = as_method(task.unschedule_task)
    get_job = as_method(jobs.get_job)
    find_jobs = as_method(jobs.find_jobs)
    run_due = as_method(jobs.run_due)
    pause = as_method(jobs.pause)
    resume = as_method(jobs.resume)
    dashboard_link = as_method(jobs.dashboard_link)
    spawn_cron = as_method(jobs.spawn_cron)

    schedule_event = as_method(events.schedule_event)
    schedule_single_event = as_method(events.schedule_single_event)
    reschedule_event = as_method(events.reschedule_event)
    unschedule_event = as_method(events.unschedule_event)
    clear_scheduled_hook = as_method(events.clear_scheduled_hook)
    unschedule_hook = as_method(events.unschedule_hook)
    get_scheduled_event = as_method(events.get_scheduled_event)
    next_scheduled = as_method(events.next_scheduled)
    get_schedule = as_method(events.get_schedule)

    get_option = as_method(options.get_option)
    add_option = as_method(options.add_option)
    update_option = as_method(options.update_option)
    delete_option = as_method(options.delete_option)
    get_transient = as_method(options.get_transient)
    set_transient = as_method(options.set_transient)
    delete_transient = as_method(options.delete_transient)
    acquire_lock = as_method(locks.acquire_lock)
    release_lock = as_method(locks.release_lock)
    lock = as_method(locks.lock)

    aadd_task_to_queue = enqueue_twin(add_task_to_queue)
    aadd_tasks_to_queue = enqueue_twin(add_tasks_to_queue)
    apublish_task = twin(publish_task, in_transactions_thread)
    aschedule_task = twin(schedule_task, in_transactions_thread)
    aunschedule_task = twin(unschedule_task, in_transactions_thread)
    aget_job = twin(get_job)
    afind_jobs = twin(find_jobs)
    arun_due = twin(run_due, in_own_thread)
    apause = twin(pause, in_transactions_thread)
    aresume = twin(resume, in_transactions_thread)
    adashboard_link = twin(dashboard_link)
    aspawn_cron = twin(spawn_cron)
    aschedule_event = twin(schedule_event, in_transactions_thread)
    aschedule_single_event = twin(schedule_single_event, in_transactions_thread)
    areschedule_event = twin(reschedule_event, in_transactions_thread)
    aunschedule_event = twin(unschedule_event, in_transactions_thread)
    aclear_scheduled_hook = twin(clear_scheduled_hook, in_transactions_thread)
    aunschedule_hook = twin(unschedule_hook, in_transactions_thread)
    aget_scheduled_event = twin(get_scheduled_event, in_transactions_thread)
    anext_scheduled = twin(next_scheduled, in_transactions_thread)
    aget_schedule = twin(get_schedule, in_transactions_thread)
    aget_option = twin(get_option, in_transactions_thread)
    aadd_option = twin(add_option, in_transactions_thread)
    aupdate_option = twin(update_option, in_transactions_thread)
    adelete_option = twin(delete_option, in_transactions_thread)
    aget_transient = twin(get_transient, in_transactions_thread)
    aset_transient = twin(set_transient, in_transactions_thread)
    adelete_transient = twin(delete_transient, in_transactions_thread)
    aacquire_lock = twin(acquire_lock)
    arelease_lock = twin(release_lock)
    alock = as_method(locks.alock)


class CurrentInstance(StoreMethods):
    """Stands for whichever instance is current at each call."""

    @property
    def runtime(self) -> Runtime:
        return current_runtime()
