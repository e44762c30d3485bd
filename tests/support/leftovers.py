from pseudocron.model.lanes import CLOSED_LIMITS
from pseudocron.model.record import FOREVER
from pseudocron.stores.transaction import each_record

_OF_SCHEDULES = "schedule:", "task-schedule:", "event:", "index:event:", "event-lock:"
_OF_TASKS_AND_QUEUES = "isolation:", "resumed:"
_LASTING = (*_OF_SCHEDULES, *_OF_TASKS_AND_QUEUES, "option:", "status:", "stats:", "migration:")


def leftovers(store):
    """The records that a store should not have once its jobs are gone."""
    # A rate that was once reached keeps one record, with the time at which it opened again.
    lanes = [
        lane for lane, at in store.lanes("").items() if at == FOREVER or not lane.startswith(CLOSED_LIMITS)
    ]
    return [record for record in each_record(store, lanes) if not record.key.startswith(_LASTING)]
