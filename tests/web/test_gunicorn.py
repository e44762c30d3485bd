"""The way of a run, from a visit to a recorded outcome, under a real gunicorn."""

import os
import select
import signal
import time

import pytest

from pseudocron.jobs import status
from tests.support.waiting import wait_for
from tests.web.sites import LOOPBACK, WEB, fetch, finished, serve


def test_a_task_waits_for_a_visit_and_the_loopback_runs_it(queue, project):
    project.write("web.py", WEB + "note([one.name for one in threading.enumerate()], 'imported')")
    server = project.gunicorn()
    project.python("import web; web.add_task_to_queue('note', 'from a script')")
    assert wait_for(lambda: project.notes("imported")[1:]) == ["['MainThread']"]
    assert [job.state for job in queue.find_jobs()] == ["waiting"]

    assert server.request() == (200, "home")
    wait_for(lambda: f'"{LOOPBACK} HTTP/1.1" 202' in server.output)
    assert wait_for(project.notes) == ["from a script"]

    # From here on the timer needs no visit.
    job = queue.add_task_to_queue("note", "later", delay=0.5)
    finished(queue, job)
    assert server.output.count('"GET ') == 1


def test_a_task_outlasts_the_timeout_of_a_lone_worker_that_keeps_serving(queue, project):
    job = queue.add_task_to_queue("slow", 3.2)
    server = project.gunicorn("--timeout", "2", "--preload")
    workers, pages = set(), 0
    while "end" not in (notes := project.notes()):
        workers.add(server.request("/pid"))
        pages += notes == project.notes() == ["start"]
        time.sleep(0.1)
    assert finished(queue, job).attempts == 1
    assert project.notes() == ["start", "end"]
    assert len(workers) == 1
    assert pages > 1


def test_four_processes_add_and_drain_a_thousand_tasks_beside_the_site(queue, project):
    code = "import sys, web\nfor n in range(250): web.add_task_to_queue('note', f'{sys.argv[1]}-{n}')\n"
    server = project.gunicorn()
    server.request()
    scripts = [project.start("python", "-c", code + "web.cron.run_due()", name) for name in "abcd"]
    assert [script.wait(90) for script in scripts] == [0] * 4
    wait_for(lambda: len(queue.find_jobs(state="done", limit=1000)) == 1000)
    assert sorted(project.notes()) == sorted(f"{name}-{n}" for name in "abcd" for n in range(250))


@pytest.mark.parametrize("timer", ["true", "false"])
def test_one_visit_drains_a_thousand_tasks_from_three_days_ago(queue, project, timer):
    queue.runtime.clock = lambda: time.time() - 3 * 86_400
    queue.add_tasks_to_queue("note", range(1000))
    server = project.gunicorn(environ={"PSEUDOCRON_TIMER": timer})
    server.request()
    wait_for(lambda: len(project.notes()) >= 1000)
    assert sorted(map(int, project.notes())) == list(range(1000))
    assert server.output.count(LOOPBACK) == 1


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix-socket"])
def test_forged_headers_do_not_steer_the_loopback(queue, project, listener, unix_socket, unix):
    fix = "from werkzeug.middleware.proxy_fix import ProxyFix\napp = ProxyFix(app, x_host=1, x_port=1)"
    project.write("web.py", WEB + fix)
    job = queue.add_task_to_queue("note", "once")
    bind = f"unix:{unix_socket}" if unix else "127.0.0.1:{port}"
    command = f"python -m gunicorn web:app --access-logfile - --bind {bind}".split()
    server = serve(project, command, address=unix_socket if unix else None)
    host, port = listener.getsockname()
    forged = {"Host": f"{host}:{port}", "X-Forwarded-Host": f"{host}:{port}", "X-Forwarded-Port": str(port)}
    assert fetch(server.address, headers=forged) == (200, "home")
    finished(queue, job)
    wait_for(lambda: f'"{LOOPBACK} HTTP/1.1" 202' in server.output)
    assert project.notes() == ["once"]
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_an_unsigned_or_expired_run_request_does_not_touch_the_store(queue, project):
    server = project.gunicorn()
    for headers in {}, {"X-Pseudocron-Token": "junk"}, {"X-Pseudocron-Token": f"1000.run.{'0' * 64}"}:
        assert server.request("/_pseudocron/run", b"", headers)[0] == 403
    assert not (project.folder / "store").exists()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("401 Unauthorized", "unauthorized"), ("301 Moved", "redirect"), ("200 OK", "wrong-responder")],
)
def test_the_fallback_runs_the_task_when_a_wrapper_answers_the_loopback(queue, project, reply, cause):
    wrapper = f"""
def guarded(environ, start_response):
    if environ.get("HTTP_COOKIE"):
        return app(environ, start_response)
    start_response({reply!r}, [("Location", "/"), ("Content-Length", "0")])
    return []
"""
    project.write("web.py", WEB + wrapper)
    job = queue.add_task_to_queue("note", "once")
    server = project.gunicorn(app="web:guarded")
    assert server.request(headers={"Cookie": "signed=in"}) == (200, "home")
    finished(queue, job)
    report = wait_for(lambda: status.latest(queue.runtime.store, "loopback"))
    assert report.facts == {"cause": cause, "detail": f"HTTP {reply[:3]}"}
    assert project.notes() == ["once"]
    assert server.output.count("The loopback request failed") == 1


@pytest.mark.parametrize("timer", ["true", "false"])
def test_a_busy_site_does_not_spawn_for_each_visit(queue, project, timer):
    server = project.gunicorn(environ={"PSEUDOCRON_TIMER": timer})
    server.request()
    began = time.monotonic()
    for number in range(100):
        assert server.request(f"/add?text={number}")[0] == 200
    wait_for(lambda: server.request() and len(project.notes()) >= 100)
    assert sorted(map(int, project.notes())) == list(range(100))
    assert server.output.count(LOOPBACK) <= 1 + time.monotonic() - began


def test_a_long_job_finishes_although_workers_are_recycled(queue, project):
    project.write("web.py", WEB + "from pseudocron.runner import runner\nrunner.FIRST_GRACE = 0.4")
    job = queue.add_task_to_queue("slow", 1.2)
    server = project.gunicorn("--max-requests", "4", "--preload")

    def done():
        assert server.request() == (200, "home")
        time.sleep(0.1)
        return "end" in project.notes()

    wait_for(done, 60)
    assert finished(queue, job).attempts == 1
    assert project.notes().count("end") == 1
    assert "Autorestarting worker" in server.output


def test_a_job_that_runs_at_most_once_is_given_time_to_end_at_a_shutdown(queue, project):
    project.write("web.py", WEB + "from pseudocron.runner import runner\nrunner.FIRST_GRACE = 0.01")
    job = queue.add_task_to_queue("slow", 1.2, max_attempts=1)
    server = project.gunicorn()
    server.request()
    wait_for(project.notes)
    server.send_signal(signal.SIGTERM)
    server.wait(30)
    assert job.refresh().state == "done"


def test_the_timer_passes_to_the_next_worker_with_no_visit(queue, project):
    first = queue.add_task_to_queue("note", "first")
    server = project.gunicorn("--preload")
    worker = int(server.request("/pid")[1])
    finished(queue, first)
    server.send_signal(signal.SIGHUP)

    def gone():
        try:
            os.kill(worker, 0)
        except ProcessLookupError:
            return True

    wait_for(gone)
    finished(queue, queue.add_task_to_queue("note", "second"))
    assert server.output.count('"GET ') == 1


def test_a_lone_worker_that_the_loopback_uses_up_leaves_no_job_stranded(queue, project):
    job = queue.add_task_to_queue("note", "once", delay=1)
    server = project.gunicorn("--max-requests", "2", "--preload")
    server.request()
    wait_for(lambda: server.output.count("Booting worker") > 1)
    finished(queue, job)
    assert project.notes() == ["once"]


def test_start_from_a_post_fork_hook_needs_no_visit(queue, project):
    project.write("gunicorn.conf.py", "def post_worker_init(worker):\n    import web; web.cron.start()")
    job = queue.add_task_to_queue("note", "once")
    server = project.gunicorn("--preload", "--workers", "2")
    finished(queue, job)
    assert project.notes() == ["once"]
    assert '"GET ' not in server.output
    assert status.latest(queue.runtime.store, "loopback") is None  # no address yet is no fault


def test_the_wp_action_fires_once_in_each_process_off_the_request_thread(queue, project):
    hook = "on('wp')(lambda: note(f'{os.getpid()} {threading.current_thread().name}'))"
    project.write("web.py", WEB + hook)
    server = project.gunicorn("--preload", "--max-requests", "3")
    workers = {server.request("/pid")[1] for _ in range(5)}
    assert len(workers) > 1

    def greeted():
        return sorted(line for line in project.notes() if line.split()[0] in workers)

    wait_for(lambda: len(greeted()) >= len(workers))
    assert greeted() == sorted(f"{worker} pseudocron-wp" for worker in workers)


@pytest.mark.parametrize("environ", [{}, {"LISTEN_FDNAMES": "web.socket"}], ids=["plain", "systemd"])
def test_a_leaving_worker_does_not_wake_a_socket_that_starts_the_server(queue, project, listener, environ):
    job, fd = queue.add_task_to_queue("note", "once"), listener.fileno()
    command = f"python -m gunicorn web:app --bind fd://{fd}".split()
    server = project.start(*command, environ=environ, pass_fds=[fd])
    fetch(listener.getsockname())
    finished(queue, job)
    server.terminate()
    server.wait(60)
    assert bool(select.select([listener], [], [], 0)[0]) == (not environ)
