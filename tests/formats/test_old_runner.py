"""A runner on format 1 takes every record in its lane of releases for a parent's success."""

from pseudocron import task
from tests.support.spying import all_records


def test_it_is_shown_no_news_of_a_parent_that_can_never_run(local_cron, monkeypatch):
    task(name="link")(lambda: None)
    chain = [local_cron.add_task_to_queue("link", {}, delay=60)]
    for _ in range(2):
        chain.append(local_cron.add_task_to_queue("link", {}, after=chain[-1:]))
    local_cron.run_due()
    store, seen = local_cron.runtime.store, set()
    write = store.write

    def write_and_look(*args):
        written = write(*args)
        seen.update(record.lane for record in all_records(local_cron))
        return written

    monkeypatch.setattr(store, "write", write_and_look)
    chain[0].delete()
    assert chain[2].refresh().state == "cancelled"
    assert seen and "live|release" not in seen
