"""What is particular to Redis. A test that reconfigures or stops a server starts its own."""

import random
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress

import pytest
import redis
import trustme
from msgspec.structs import replace
from redis.backoff import NoBackoff
from redis.retry import Retry

from pseudocron.model.errors import ConnectionLost, SettingsError, StoreError
from pseudocron.model.record import FOREVER, SECOND, Record
from pseudocron.stores import networked, open_store
from pseudocron.stores.redis import connections
from tests.support.needs import give_up
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.admin = redis.Redis("127.0.0.1", port=self.port, retry=Retry(NoBackoff(), 0))

    def start(self, *options):
        self.kill()
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder, "--save", ""]
        self.process = subprocess.Popen(["redis-server", *place, *options], stdout=subprocess.DEVNULL)
        wait_for(self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None, "redis-server did not start"
        with suppress(redis.ConnectionError):
            return self.admin.ping()

    def kill(self):
        self.admin.connection_pool.disconnect()
        if self.process:
            self.process.kill()
            self.process.wait()

    def calls(self, command):
        return self.admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


@pytest.fixture
def server(tmp_path):
    if not shutil.which("redis-server"):
        give_up("redis-server is not installed")
    server = Server(tmp_path)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def store(server, opened):
    return opened(server.url, "site")


def jobs(count, rev=0):
    return [Record(f"k{n:05}", "lane", 1, "{}", '"private"', rev) for n in range(count)]


def problems(store):
    return " ".join(risk.problem for risk in store.risks())


def failure(call, kind=StoreError):
    """Everything that a log would show of the error."""
    with pytest.raises(kind) as caught:
        call()
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("scheme", ["redis", "rediss", "valkey", "valkeys"])
def test_the_location_has_no_credentials(scheme):
    store = open_store(f"{scheme}://ada:hunter2@127.0.0.1:7000/3?password=hunter2", "site")
    assert store.location == f"{scheme}://127.0.0.1:7000/3 (namespace site)"


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1",
        "redis://:12#hunter2@127.0.0.1",
        "redis://:12?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/jobs",
        "redis://:hunter2@127.0.0.1?socket_timeout=soon",
        "redis://:hunter2@127.0.0.1?colour=red",
        "redis+sentinel://:hunter2@127.0.0.1",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    assert "hunter2" not in failure(lambda: open_store(url), SettingsError)


@pytest.mark.parametrize("module", ["redis", "hiredis"])
def test_a_missing_driver_names_the_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pseudocron[redis]" in failure(lambda: open_store("redis://127.0.0.1"), SettingsError)


def test_a_wrong_password_names_the_host_only(server, opened):
    server.admin.config_set("requirepass", "r/ght")
    text = failure(lambda: opened(server.url.replace("//", "//:hunter2@"), "site").lanes(""))
    assert f"127.0.0.1:{server.port}" in text
    assert "hunter2" not in text
    assert opened(server.url.replace("//", "//:r%2Fght@"), "site").lanes("") == {}


def test_a_disabled_command_does_not_echo_its_arguments(server, store):
    server.start("--rename-command", "EVALSHA", "")
    text = failure(lambda: store.write(jobs(1), [], [], 1))
    assert "EVALSHA" in text
    assert "k00000" not in text


def test_tls_checks_the_certificate(server, opened, tmp_path):
    authority, port, ca, cert = trustme.CA(), free_port(), tmp_path / "ca.pem", tmp_path / "cert.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    server.start(
        "--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", cert, "--tls-auth-clients", "no"
    )
    assert opened(f"valkeys://127.0.0.1:{port}?ssl_ca_certs={ca}", "site").write(jobs(1), [], [], 1)
    for url in f"rediss://127.0.0.1:{port}", f"rediss://localhost:{port}?ssl_ca_certs={ca}":
        assert "certificate" in failure(opened(url, "site").now)


def test_a_self_signed_chain_as_on_heroku_gets_advice_that_works(server, opened, tmp_path):
    authority, port, cert = trustme.CA(), free_port(), tmp_path / "cert.pem"
    authority.issue_cert("elsewhere.test").private_key_and_cert_chain_pem.write_to_path(cert)
    authority.cert_pem.write_to_path(cert, append=True)
    server.start(
        "--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", cert, "--tls-auth-clients", "no"
    )
    url = f"rediss://127.0.0.1:{port}"
    assert "?ssl_cert_reqs=none" in failure(opened(url, "site").now)
    assert opened(f"{url}?ssl_cert_reqs=none", "site").write(jobs(1), [], [], 1)


def test_keys_hold_the_namespace_never_expire_and_go_with_their_records(server, store):
    assert store.write(jobs(3), [], [], 1)
    assert all(key.startswith(b"{site}:") and server.admin.ttl(key) == -1 for key in server.admin.scan_iter())
    assert store.write([], [], store.claim(["lane"], 1, 3, "out", 2), 3)
    assert server.admin.keys() == [b"{site}:format"]


def test_a_newer_format_is_refused_by_name(server, store):
    server.admin.set("{site}:format", 99)
    assert "format version 99" in failure(lambda: store.write(jobs(1), [], [], 1))
    assert server.admin.keys() == [b"{site}:format"]


def test_a_policy_that_evicts_is_refused(server, store):
    server.admin.config_set("maxmemory-policy", "allkeys-lru")
    assert "evict" in problems(store)  # but with no limit set, it cannot yet
    server.admin.config_set("maxmemory", "100mb")
    store.close()
    assert "allkeys-lru" in failure(lambda: store.write(jobs(1), [], [], 1))
    server.admin.config_set("maxmemory-policy", "volatile-lru")
    assert store.write(jobs(1), [], [], 1)


def test_without_persistence_the_risk_and_then_the_loss_are_reported(server, store):
    assert store.write(jobs(1), [], [], 1)
    assert "append-only" in problems(store)
    assert "vanished" not in problems(store)
    server.start()
    failure(store.risks, ConnectionLost)
    assert "vanished" in problems(store)


def test_with_persistence_a_killed_server_keeps_every_write(server, store):
    options = "--appendonly", "yes", "--appendfsync", "always", "--rename-command", "CONFIG", ""
    server.start(*options)
    assert store.write(jobs(50), [], [], 1)
    claimed = store.claim(["lane"], 1, 20, "out", 2)
    server.start(*options)
    failure(store.risks, ConnectionLost)
    assert store.risks() == []
    assert store.scan(["lane", "out"], 99) == claimed + jobs(50, rev=1)[20:]


def test_a_user_without_info_can_work_and_is_told(server, opened):
    server.admin.execute_command("ACL SETUSER app on >pass ~{site}:* &{site}:* +@all -@dangerous")
    store = opened(server.url.replace("//", "//app:pass@"), "site")
    assert store.write(jobs(2), [], [], 1)
    assert "does not tell" in problems(store)


def test_flushed_scripts_are_loaded_again(server, store):
    for job in jobs(2):
        assert store.write([job], [], [], 1)
        server.admin.script_flush()
    assert store.count(["lane"], 9) == 2


def test_a_full_server_refuses_new_work_whole_and_lets_the_rest_drain(server, store):
    assert store.lanes("") == {}
    server.admin.config_set("maxmemory", server.admin.info("memory")["used_memory"] + 1_500_000)
    accepted = 0
    with pytest.raises(StoreError, match="maxmemory"):
        for start in range(0, 10_000, 100):
            store.write([replace(job, body="1" * 2000) for job in jobs(start + 100)[start:]], [], [], 1)
            accepted += 100
    assert len(store.scan(["lane"], 10_000)) == server.admin.hlen("{site}:payloads") == accepted > 0
    server.admin.config_set("maxmemory", 1)
    assert "private" not in failure(lambda: store.write([replace(jobs(1)[0], key="new")], [], [], 1))
    claimed = store.claim(["lane"], 1, accepted, "out", 2)
    assert store.write([], [replace(job, lane="done") for job in claimed], [], 3)
    assert store.count(["done"], 10_000) == accepted
    assert store.lanes("") == {"done": 1}


def test_a_demoted_primary_is_dropped_with_nothing_written(server, store):
    assert store.write(jobs(1), [], [], 1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server.admin.replicaof(*silent.getsockname())
        assert "read only" in failure(lambda: store.claim(["lane"], 1, 1, "out", 2), ConnectionLost)
        wait_for(lambda: len(server.admin.client_list()) == 1)
        server.admin.replicaof("NO", "ONE")
    assert store.scan(["lane"], 9) == jobs(1, rev=1)


def test_a_claim_whose_reply_is_lost_is_not_repeated(server, opened):
    with Proxy(server.url) as proxy:
        store = opened(f"{proxy.url}?retry_on_timeout=yes", "site")
        assert store.write(jobs(5), [], [], 1)
        store.claim(["lane"], 1, 1, "out", 2)
        proxy.lose_next_reply()
        failure(lambda: store.claim(["lane"], 1, 1, "out", 3), ConnectionLost)
        assert [job.rev for job in store.scan(["out"], 9)] == [2, 3]


def test_a_silent_server_times_out_and_its_late_reply_is_never_read(server, opened):
    with Proxy(server.url) as proxy:
        store = opened(f"{proxy.url}?socket_timeout=1", "site")
        assert store.write(jobs(1), [], [], 1)
        proxy.freeze()
        assert "Timeout" in failure(lambda: store.count(["lane"], 9), ConnectionLost)
        proxy.restore()
        assert store.count(["other"], 9) == 0


def test_a_full_server_has_its_format_raised(server, store):
    server.admin.set("{site}:format", 1)
    server.admin.config_set("maxmemory", 1)
    assert store.lanes("") == {}
    assert server.admin.get("{site}:format") == b"2"


def test_a_quiet_listener_pings_and_outlives_a_failing_callback(server, store, monkeypatch):
    monkeypatch.setattr(connections, "QUIET_SECONDS", 0.01)
    calls = threading.Semaphore(0)

    def callback():
        calls.release()
        raise RuntimeError

    pings = server.calls("ping")
    stop = store.listen(callback)
    try:
        assert calls.acquire(timeout=30)
        wait_for(lambda: server.calls("ping") > pings + 2)
        assert not calls.acquire(blocking=False)
        store.notify()
        assert calls.acquire(timeout=30)
        assert server.calls("subscribe") == 1
    finally:
        stop()


def test_now_follows_the_server_and_seldom_asks_it(server, store, monkeypatch):
    drift = 0
    monkeypatch.setattr(networked, "monotonic_ns", lambda: time.monotonic_ns() + drift * 10**9)

    def is_right():
        (before, _), now, (after, _) = server.admin.time(), store.now(), server.admin.time()
        return before - 10 <= now / SECOND <= after + 10

    assert is_right()
    asked = server.calls("time")
    readings = [store.now() for _ in range(1000)]
    assert readings == sorted(readings)
    assert server.calls("time") <= asked + 1
    drift = 60
    assert is_right()
    server.kill()
    drift = 120
    assert store.now() > readings[-1]


def test_batches_beyond_what_lua_can_unpack(store):
    count = connections.ARGUMENTS_PER_SECOND // 2
    assert store.write(jobs(count), [], [], 1)
    claimed = store.claim(["lane"], FOREVER, sys.maxsize, "out", 2)
    assert list(store.get([job.key for job in claimed]).values()) == claimed
    assert store.write([], [replace(job, lane="lane") for job in claimed], [], 3)
    assert store.scan(["lane", "out"], sys.maxsize) == jobs(count, rev=3)
    assert store.write([], [], jobs(count, rev=3), 4)
    assert store.lanes("") == {}


def test_uneven_lanes_merge_in_byte_order(store):
    rng = random.Random(1)
    keys = sorted({"".join(rng.choices("aaaaaaaB-é😀", k=rng.randint(1, 14))) for _ in range(600)})
    lanes = [str(n) for n in range(12)]
    records = [Record(key, lanes[int(rng.random() ** 4 * 12)], 1, "{}") for key in keys]
    assert store.write(records, [], [], 1)
    assert [each.key for each in store.scan(lanes, 300, newest=True)] == keys[::-1][:300]
    for start in range(0, len(keys), 100):
        assert [each.key for each in store.claim(lanes, 1, 100, "out", 2)] == keys[start : start + 100]


def test_text_that_is_not_unicode_is_a_store_error(store):
    assert "surrogates" in failure(lambda: store.write([Record("a", "lane", 1, '"\ud800"')], [], [], 1))
    assert store.lanes("") == {}


GEVENT_PROGRAM = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from pseudocron.stores import open_store
store = open_store(sys.argv[1], "site")
def read(): return [store.count(["lane"], 9) for _ in range(300)]
read()
workers = [gevent.get_hub().threadpool.spawn(read), gevent.spawn(read), gevent.spawn(read)]
print(sum(sum(worker.get()) for worker in workers))
"""


def test_greenlets_and_real_threads_share_a_store_under_gevent(server, store):
    assert store.write(jobs(1), [], [], 1)
    assert subprocess.check_output([sys.executable, "-c", GEVENT_PROGRAM, server.url], timeout=60) == b"900\n"
