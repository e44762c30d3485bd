"""What becomes of running jobs when Python exits.

Python closes its pools before `atexit`. The first tests watch the private names that let us stop earlier.
"""

import pytest

from tests.runner.parts import only_on, outcomes
from tests.support.waiting import wait_for

LEAVING = """
    import threading, time
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from pseudocron import PseudoCron, on
    from pseudocron.runner import services

    @on("my_execute_task_pooled")
    def pooled(_):
        started.set()
        assert services._exiting.wait(30)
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


WEB = """
import asyncio
from pseudocron import PseudoCron, current_job, task
from pseudocron.model.errors import StoreError

cron = PseudoCron(async_jobs=5)
down = asyncio.Event()

def refuse(_creates, updates, *_):
    if any(one.lane.startswith("done") for one in updates):
        note("an outcome waits too")
    raise StoreError("down")

def charge():
    cron.runtime.store.write = refuse
    down.set()

@task
async def order():
    await current_job().astep("charge", charge)

@task
async def mail():
    await down.wait()

mail.enqueue()
order.enqueue()
"""


def test_a_worker_exits_while_an_async_step_waits_for_the_store(sqlite_address, project):
    project.write("web.py", WEB)
    command = "python", "-m", "pseudocron", "--app", "web", "worker", "--grace", "0.1"
    worker = project.start(*command, environ=sqlite_address.environ)
    wait_for(project.notes)
    worker.terminate()
    worker.wait(15)


@only_on("sqlite")
def test_thread_pools_work_until_the_jobs_of_an_exiting_process_end(address, project, queue):
    job = queue.add_task_to_queue("pooled")
    project.write(
        "leaving.py",
        """
        import asyncio, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from pseudocron import PseudoCron, on

        cron, started, exiting = PseudoCron(), threading.Event(), threading.Event()

        @on("my_execute_task_pooled")
        async def pooled(_):
            started.set()
            exiting.wait()
            for _ in range(10):
                await asyncio.to_thread(time.sleep, 0.01)
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(int).result()

        cron.start()
        started.wait()
        exiting.set()
        """,
    )
    process = project.start("python", "leaving.py", environ=address.environ)
    assert process.wait(60) == 0
    assert outcomes(job) == ["done"]
