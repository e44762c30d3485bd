"""On every server, a visit runs a task exactly once, and in the way that the docs say."""

import ssl

import pytest
import trustme

from pseudocron.jobs import status
from tests.support.waiting import wait_for
from tests.web.sites import WEB, fetch, fetch_by_uwsgi_protocol, finished, serve, uwsgi

HERE = "127.0.0.1:{port}"
GUNICORN = f"python -m gunicorn web:app --bind {HERE}"


@pytest.fixture
def check(queue, project):
    def run(visit, runner, loopback):
        job = queue.add_task_to_queue("note", "once")
        assert visit() == (200, "home")
        assert finished(queue, job).attempts == 1
        store = queue.runtime.store
        if loopback:
            assert wait_for(lambda: status.latest(store, "loopback")).facts["cause"] == loopback
        assert status.latest(store, "runner").facts["kind"] == runner
        assert visit() == (200, "home")
        assert project.notes() == ["once"]

    return run


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("python -m flask --app web run --reload --port {port}", id="flask-reloader"),
        pytest.param(GUNICORN, id="gunicorn-sync"),
        pytest.param(f"{GUNICORN} --threads 4", id="gunicorn-gthread"),
        pytest.param(f"{GUNICORN} -k gevent", id="gunicorn-gevent"),
        pytest.param(f"{GUNICORN} -k gevent --preload", id="gunicorn-gevent-preload"),
        pytest.param(f"{GUNICORN} --preload --workers 3", id="gunicorn-preload"),
    ],
)
def test_servers_that_show_their_socket(project, check, command):
    # Using the store at import leaves a connection open for the fork.
    project.write("web.py", WEB + "cron.update_option('deployed', True)")
    server = serve(project, command.split())
    check(lambda: fetch(server.address), "loopback", "ok")
    assert "Traceback" not in server.output


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(f"python -m waitress --listen {HERE} web:app", id="waitress"),
        pytest.param("python -m granian --interface wsgi --port {port} web:app", id="granian"),
    ],
)
@pytest.mark.parametrize("told", [False, True], ids=["alone", "loopback_url"])
def test_servers_that_hide_their_socket(project, check, command, told):
    if told:
        command = f"env PSEUDOCRON_LOOPBACK_URL=http://{HERE} {command}"
    server = serve(project, command.split())
    check(lambda: fetch(server.address), *(("loopback", "ok") if told else ("thread", "no-address")))


@pytest.mark.parametrize(
    ("options", "runner", "loopback"),
    [
        (f"--http-socket {HERE} --enable-threads --master --processes 2", "loopback", "ok"),
        (f"--http {HERE} --threads 2 --master", "thread", "no-address"),
        (f"--socket {HERE} --enable-threads", "thread", "no-address"),
        (f"--http-socket {HERE} --master --processes 2", "inline", "ok"),
        (f"--http {HERE} --master", "inline", None),  # a lone worker tries no loopback
        (f"--socket {HERE} --master --processes 2", "inline", "no-address"),
    ],
    ids=[f"{way}-{kind}" for kind in ("threads", "frozen") for way in ("http-socket", "http", "protocol")],
)
def test_uwsgi(project, check, options, runner, loopback):
    project.write("web.py", WEB + "cron.update_option('deployed', True)")
    server = serve(project, uwsgi(options))
    get = fetch_by_uwsgi_protocol if options.startswith("--socket") else fetch
    wait_for(lambda: "spawned uWSGI worker" in server.output)
    check(lambda: get(server.address), runner, loopback)
    assert get(server.address, "/file") == (200, (project.folder / "web.py").read_text())
    assert "Traceback" not in server.output


def test_gunicorn_with_tls(project, check):
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(project.folder / "tls.pem")
    server = serve(project, f"{GUNICORN} --certfile tls.pem --keyfile tls.pem".split())
    check(lambda: fetch(server.address, tls=client), "loopback", "ok")


@pytest.mark.parametrize(
    ("source", "environ", "path", "headers"),
    [
        pytest.param("", {"SCRIPT_NAME": "/shop"}, "/shop/", {}, id="script-name"),
        pytest.param(
            "from werkzeug.middleware.dispatcher import DispatcherMiddleware\n"
            "app = DispatcherMiddleware(Flask('other'), {'/shop': app})",
            {},
            "/shop/",
            {},
            id="dispatcher",
        ),
        pytest.param(
            "app.config['TRUSTED_HOSTS'] = ['shop.test']", {}, "/", {"Host": "shop.test"}, id="trusted-hosts"
        ),
        pytest.param(
            "from werkzeug.middleware.proxy_fix import ProxyFix\n"
            "app.wsgi_app = ProxyFix(app.wsgi_app, x_host=1, x_prefix=1)",
            {},
            "/",
            {"X-Forwarded-Host": "shop.test", "X-Forwarded-Proto": "https", "X-Forwarded-Prefix": "/shop"},
            id="proxy-fix",
        ),
    ],
)
def test_mounts_and_host_checks(project, check, source, environ, path, headers):
    project.write("web.py", WEB + source)
    server = project.gunicorn(environ=environ)
    check(lambda: server.request(path, headers=headers), "loopback", "ok")


def test_uwsgis_post_fork_hook_needs_no_visit(queue, project):
    project.write("web.py", WEB + "import uwsgi\nuwsgi.post_fork_hook = cron.start")
    job = queue.add_task_to_queue("note", "once")
    serve(project, uwsgi(f"--socket {HERE} --enable-threads --master --processes 2"))
    finished(queue, job)
    assert project.notes() == ["once"]
