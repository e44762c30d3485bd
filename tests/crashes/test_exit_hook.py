"""Python closes its pools before `atexit`. These tests watch the private names that let us stop earlier."""

import pytest

from tests.crashes.parts import only_on, outcomes

LEAVING = """
    import threading, time
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from pseudocron import PseudoCron, on
    from pseudocron.runner import shutdown

    @on("my_execute_task_pooled")
    def pooled(_):
        started.set()
        assert shutdown._exiting.wait(30)
        return pool.submit(abs, -1).result()

    if __name__ == "__main__":
        pool, started = {pool}(1), threading.Event()
        pool.submit(int).result()  # its thread is now idle, and is no daemon
        PseudoCron().start()
        started.wait()
"""

STAYING = """
    import threading
    from pseudocron import PseudoCron, on

    cron, started = PseudoCron(), threading.Event()

    @on("my_execute_task_pooled")
    def outlast_the_main_thread(_):
        started.set()
        threading.main_thread().join()

    def serve():
        threading.main_thread().join()
        note(cron.add_task_to_queue("pooled").wait(30).state)

    threading.Thread(target=serve).start()
    cron.start()
    started.wait()
"""


@only_on("sqlite")
@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_a_job_can_use_the_apps_pool_while_python_exits(address, project, queue, pool):
    job = queue.add_task_to_queue("pooled")
    project.write("leaving.py", LEAVING.format(pool=pool))
    assert project.start("python", "leaving.py", environ=address.environ).wait(60) == 0
    assert (outcomes(job), job.result) == (["done"], 1)


@only_on("sqlite")
def test_jobs_go_on_while_another_thread_keeps_the_program_alive(address, project, queue):
    job = queue.add_task_to_queue("pooled")
    project.write("staying.py", STAYING)
    assert project.start("python", "staying.py", environ=address.environ).wait(60) == 0
    assert (outcomes(job), project.notes()) == (["done"], ["done"])
