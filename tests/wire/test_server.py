"""The server as a real process, under clients and stores that misbehave."""

import os
import resource
import shutil
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from keyengine import LimitError, Request
from keyengine.stores import Hit, open_store
from keyengine.wire import Client, UnavailableError
from keyengine.wire.calls import Caller
from keyengine.wire.handler import Handler
from keyengine.wire.workers import Job, Workers
from support import RedisServer, free_port, run_cli, wait_until
from wire.kit import EVERYTHING, PROMPT, SALT, SMALL, fill, pack, raw_socket, unpack

PLAIN = Request(PROMPT)


@pytest.fixture
def own_redis(tmp_path, engine):
    server = RedisServer(tmp_path / "redis")
    with open_store(server.url) as store:
        fill(engine, store, engine.keys(PLAIN))
    yield server
    server.kill()


@contextmanager
def hung(redis):
    process = redis.client.info("server")["process_id"]
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def test_two_servers_before_one_store_give_its_answers(serve, engine, store_url):
    services = [serve(url=store_url), serve(url=store_url, bind="tcp://127.0.0.1:*")]
    with open_store(store_url) as store:
        for chunks in (0, 3):
            fill(engine, store, engine.keys(EVERYTHING), chunks)
            for service in services:
                with Client(engine, service.endpoint, timeout=30) as client:
                    hits = client.lookup_batch([EVERYTHING, PLAIN])
                assert [hit.chunks for hit in hits] == [chunks, 0]
    for service in services:
        service.stop()


@pytest.mark.parametrize("kind", [zmq.DEALER, zmq.REQ])
def test_a_client_with_only_zmq_and_msgpack_can_look_up(serve, engine, store, kind):
    fill(engine, store, engine.keys(Request(PROMPT, cache_salt=SALT)), 2)
    with raw_socket(serve().endpoint, kind) as dealer:

        def ask(namespace, **body):
            header = {"protocol": 1, "id": 9, "schema": 2, "namespace": namespace}
            dealer.send_multipart([pack(header), pack(body)])
            return [unpack(frame) for frame in dealer.recv_multipart()]

        header, hello = ask(None, op="hello")
        namespace, settings = header["namespace"], dict(reversed(hello["settings"].items()))
        tokens = b"".join(token.to_bytes(4, "little") for token in PROMPT)
        query = {"request": {"tokens": tokens, "cache_salt": SALT}}
        keys = ask(namespace, op="keys", settings=settings, query=query)[1]["keys"]
        assert store.get(keys["prefix"] + keys["digests"][:32].hex()) == b"kv"
        for each in (query, {"keys": keys}):
            reply = ask(namespace, op="lookup", settings=settings, query=each)[1]
            assert reply == {"op": "hit", "tokens": 8, "chunks": 2, "schema": 2}


def test_malformed_frames_get_errors_and_leave_no_secret_in_the_log(serve, engine):
    service = serve(bind="tcp://127.0.0.1:*")
    header, body = Caller(engine).lookup(EVERYTHING).frames
    damaged = body.replace(SALT.encode(), SALT.encode()[:-1] + b"\xff")
    with socket.create_connection(("127.0.0.1", int(service.endpoint.rpartition(":")[2]))) as tcp:
        tcp.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
    with raw_socket(service.endpoint) as dealer:
        for frames in (
            [b""],
            [b"", b""],
            [body],
            [body, header],
            [header, body[:-5]],
            [header, damaged],
            [header, body, *[b"x"] * 5000],
        ):
            dealer.send_multipart(frames)
            reply = unpack(dealer.recv_multipart()[-1])
            assert reply["kind"] == "protocol" and SALT[:-1] not in reply["message"]
        dealer.send_multipart([header, body])
        assert unpack(dealer.recv_multipart()[1])["op"] == "hit"
    service.stop()
    assert "malformed" in service.log and SALT[:-1] not in service.log


def test_a_call_past_the_size_limit_is_refused_and_a_huge_one_is_never_read(serve, engine):
    service, caller = serve("--max-message-mib", "2"), Caller(engine)
    within, past, huge = (Request.from_packed(bytes(n << 19)) for n in (3, 5, 128))
    with Client(engine, service.endpoint, timeout=30) as client:
        assert client.lookup(within) == Hit()
        for request in (past, huge):
            with pytest.raises(LimitError, match="limit of 2,097,152"):
                client.lookup(request)
        with raw_socket(service.endpoint) as dealer:
            dealer.send_multipart(caller.lookup(past).frames)
            assert unpack(dealer.recv_multipart()[1])["reason"] == "message_size"
            with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                dealer.send_multipart(caller.lookup(huge).frames)
                assert monitor.poll(30_000)
                dealer.disable_monitor()
        assert client.stats().refusals == {"message_size": 1}


def test_a_client_that_never_reads_loses_its_replies_and_delays_nobody(serve, engine):
    service = serve()
    frames = Caller(engine).keys(Request(list(range(1024)))).frames
    with Client(engine, service.endpoint, timeout=30) as client:
        with raw_socket(service.endpoint, rcvhwm=1) as slow:
            for _ in range(1000):
                slow.send_multipart(frames)
            wait_until(lambda: client.stats().calls.get("keys") == 1000, "the calls to be read")
            assert client.stats().dropped_replies > 700
        assert client.lookup(PLAIN) == Hit()
    service.stop()


def test_a_client_that_vanishes_before_its_reply_harms_nobody(serve, engine, own_redis):
    service = serve("--store-timeout", "30", url=own_redis.url)
    caller = Caller(engine)
    with Client(engine, service.endpoint, timeout=30) as client:
        with hung(own_redis):
            with raw_socket(service.endpoint) as dealer:
                dealer.send_multipart(caller.lookup(PLAIN).frames)
                dealer.send_multipart(caller.hello().frames)
                dealer.recv_multipart()
            for _ in range(100):  # round trips, in which the server notices the closing
                client.hello()
        wait_until(lambda: client.stats().dropped_replies == 1, "the reply to be dropped")
        assert client.lookup(PLAIN).tokens == 16


def test_a_store_outage_is_reported_and_outlived(serve, engine, own_redis):
    service = serve(url=own_redis.url)
    strict = Client(engine, service.endpoint, timeout=30)
    with strict, Client(engine, service.endpoint, timeout=30, outage_is_miss=True) as lenient:
        assert lenient.lookup(PLAIN).tokens == 16
        own_redis.client.save()
        own_redis.kill()
        with pytest.raises(UnavailableError, match="cannot read the store"):
            strict.lookup(PLAIN)
        assert lenient.lookup(PLAIN) == Hit() and lenient.outages == {"store": 1}
        own_redis.start()
        wait_until(lambda: lenient.lookup(PLAIN).tokens == 16, "Redis to load")


def test_while_the_store_hangs_the_queue_is_capped_and_other_calls_go_on(serve, engine, own_redis):
    service, caller = serve("--store-timeout", "30", url=own_redis.url), Caller(engine)
    with raw_socket(service.endpoint) as dealer, Client(engine, service.endpoint) as client:
        with hung(own_redis):
            for _ in range(40):
                dealer.send_multipart(caller.lookup(PLAIN).frames)
            assert [unpack(dealer.recv_multipart()[1])["reason"] for _ in range(8)] == ["busy"] * 8
            assert client.keys(PLAIN, timeout=30) == engine.keys(PLAIN)
        assert [unpack(dealer.recv_multipart()[1])["tokens"] for _ in range(32)] == [16] * 32


def test_the_queue_is_capped_in_bytes_too(serve, engine, own_redis):
    service = serve("--store-timeout", "30", "--max-message-mib", "1", url=own_redis.url)
    frames = Caller(engine).lookup(Request.from_packed(bytes(1_000_000))).frames
    with raw_socket(service.endpoint) as dealer, hung(own_redis):
        for _ in range(5):
            dealer.send_multipart(frames)
        assert unpack(dealer.recv_multipart()[1])["reason"] == "busy"


def test_the_queue_is_capped_over_all_clients_and_in_age(engine, store):
    handler, finished = Handler(engine, store), threading.Semaphore(0)
    workers = Workers(handler, 1, finished.release)
    fresh = handler.read(Caller(engine).lookup(PLAIN).frames)
    stale = fresh._replace(started=fresh.started - 6)
    taken = [workers.submit(Job([b"%d" % peer], stale, 1)) for peer in range(513)]
    assert taken == [True] * 512 + [False]
    assert all(finished.acquire(timeout=30) for _ in range(512))
    assert [unpack(frames[-1])["reason"] for frames in workers.replies()] == ["busy"] * 512
    assert workers.submit(Job([b"again"], fresh, 1))
    workers.stop()


def test_more_connections_than_the_usual_limit_of_open_files(serve, engine):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        service = serve()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with ExitStack() as stack:
        for _ in range(200):
            idle = stack.enter_context(socket.socket(socket.AF_UNIX))
            idle.connect(service.endpoint.removeprefix("ipc://"))
        with Client(engine, service.endpoint, timeout=5) as client:
            assert client.lookup(PLAIN) == Hit()
    service.stop()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly(serve, number):
    service = serve()
    service.stop(number)
    assert not os.path.exists(service.endpoint.removeprefix("ipc://"))


def test_a_call_that_has_begun_is_answered_before_it_stops(serve, engine, own_redis):
    service, caller = serve("--store-timeout", "30", url=own_redis.url), Caller(engine)
    with raw_socket(service.endpoint) as dealer:
        with hung(own_redis):
            dealer.send_multipart(caller.lookup(PLAIN).frames)
            dealer.send_multipart(caller.hello().frames)
            assert unpack(dealer.recv_multipart()[1])["op"] == "hello"
            service.process.terminate()
        assert unpack(dealer.recv_multipart()[1])["tokens"] == 16
    assert service.process.wait(30) == 0


def test_a_store_that_hangs_cannot_keep_it_from_stopping(serve, engine, own_redis):
    service = serve("--store-timeout", "600", url=own_redis.url)
    with hung(own_redis), Client(engine, service.endpoint, timeout=0.3) as client:
        with pytest.raises(UnavailableError):
            client.lookup(PLAIN)
        service.stop()


def test_metrics_are_served_on_loopback(serve, engine, store):
    legacy = {"pythonhashseed": 0, "clean_for": engine.namespace_id}
    dual, port = engine.derive(phase="dual", legacy=legacy), free_port()
    fill(dual, store, dual.legacy_keys(PLAIN))
    service = serve("--metrics", port, settings=SMALL | {"phase": "dual", "legacy": legacy})
    with Client(dual, service.endpoint, timeout=30) as client:
        client.lookup_batch([PLAIN, EVERYTHING, PLAIN.replace(extra={"steering": 1})])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
        page = response.read().decode()
    samples = {
        (sample.name.removeprefix("keyengine_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    assert (samples["hits_total", "1"], samples["hits_total", "2"]) == (1, 0)
    assert samples["lookups_total",] == 2
    assert samples["refusals_total", "uncovered_identity"] == 1
    assert samples["call_seconds_sum", "lookup_batch"] > 0 and SALT not in page
    with open("/proc/net/tcp") as table:
        listening = [row[1] for row in map(str.split, table) if row[3] == "0A"]
    assert [each for each in listening if each.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]


def test_threads_can_serve_a_directory_too(serve, engine, store):
    service = serve("--threads", "2")
    fill(engine, store, engine.keys(PLAIN))
    with Client(engine, service.endpoint, timeout=30) as client, ThreadPoolExecutor(8) as pool:
        hits = pool.map(lambda n: client.lookup(Request(PROMPT[: n % 17])).tokens, range(200))
        assert list(hits) == [n % 17 // 4 * 4 for n in range(200)]


def test_it_does_not_start_on_a_wrong_call(serve, store):
    port = free_port()
    first = serve("--metrics", port, bind="tcp://127.0.0.1:*")
    start = ["serve", "--config", first.config, "--store", store.url, "--bind"]
    unused = f"ipc://{first.folder}/t"
    for arguments, said in [
        ([first.endpoint], "already in use"),
        ([f"ipc://{first.folder}/missing/s"], "No such file"),
        (["127.0.0.1:5555"], "give ipc://PATH or tcp://HOST:PORT"),
        ([unused, "--metrics", port], "cannot serve metrics"),
        ([unused, "--metrics", "http"], "PORT"),
    ]:
        assert said in run_cli(*start, *arguments, status=2).stderr
    shutil.rmtree(store.url)
    assert "cannot open the store" in run_cli(*start, unused, status=2).stderr
