"""Messages that are stored with a new job, as a mail's content is."""

from pseudocron import current_job, task
from pseudocron.api import queue
from pseudocron.jobs import steps
from pseudocron.jobs.enqueue import FirstMessages


def test_each_store_holds_the_largest_mail_until_its_job_is_done(cron):
    chunks, store = [f'"{number:x>960000}"' for number in range(37)], cron.runtime.store

    @task
    def read():
        return steps.read_messages(store, current_job().record.key, "part") == chunks

    [job] = queue.add(cron.runtime, "read", ["{}"], {}, FirstMessages([("part", one) for one in chunks]))
    cron.run_due()
    assert job.refresh().result is True
    assert store.lanes("message|") == {}
