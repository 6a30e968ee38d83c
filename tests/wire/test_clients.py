"""Both clients, against a real server that is slow, dead or restarted."""

import asyncio
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from keyengine import ConfigError, IdentityError, Request
from keyengine.stores import Hit
from keyengine.wire import AsyncClient, Client, MismatchError, UnavailableError
from keyengine.wire.handler import Handler
from wire.kit import EVERYTHING, PROMPT, fill

PLAIN = Request(PROMPT)


class Awaited:
    """An AsyncClient with the blocking one's manners, so that one suite tests both."""

    def __init__(self, *arguments, **options):
        self._client, self._runner = AsyncClient(*arguments, **options), asyncio.Runner()

    def __getattr__(self, name):
        member = getattr(self._client, name)
        if not asyncio.iscoroutinefunction(member):
            return member
        return lambda *arguments, **options: self._runner.run(member(*arguments, **options))

    def close(self):
        self._client.close()
        self._runner.close()


@pytest.fixture(params=[Client, Awaited])
def connect(request, engine, store):
    fill(engine, store, engine.keys(PLAIN), 3)
    opened = []

    def connect(endpoint, engine=engine, timeout=30, **options):
        opened.append(request.param(engine, endpoint, timeout=timeout, **options))
        return opened[-1]

    yield connect
    for client in opened:
        client.close()


def test_every_operation(serve, connect, engine):
    client = connect(serve().endpoint)
    assert client.hello().namespace_settings["chunk_size"] == 4
    assert client.keys(EVERYTHING) == engine.keys(EVERYTHING)
    assert client.lookup(PLAIN) == client.lookup(engine.keys(PLAIN)) == Hit(12, 3, 2)
    assert client.lookup_batch(iter([EVERYTHING, PLAIN])) == [Hit(), Hit(12, 3, 2)]
    assert client.stats().calls == {"hello": 1, "keys": 1, "lookup": 2, "lookup_batch": 1}


def test_the_reply_to_a_call_that_timed_out_answers_no_later_call(serve, connect):
    service = serve()
    client = connect(service.endpoint)
    client.hello()
    with service.frozen(), pytest.raises(UnavailableError) as caught:
        client.lookup(PLAIN, timeout=0.2)
    assert caught.value.reason == "timeout"
    assert client.lookup(EVERYTHING) == Hit()
    assert client.lookup(PLAIN).tokens == 12


def test_a_repeated_reply_answers_no_later_call(connect, engine, store):
    """Our server never repeats a reply, but a proxy in between might."""
    handler = Handler(engine, store)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.rcvtimeo, router.linger = 30_000, 0
        port = router.bind_to_random_port("tcp://127.0.0.1")

        def answer_twice():
            for _ in range(2):
                peer, *frames = router.recv_multipart()
                for _ in range(2):
                    router.send_multipart([peer, *handler.answer(handler.read(frames))])

        with ThreadPoolExecutor(1) as pool:
            pool.submit(answer_twice)
            client = connect(f"tcp://127.0.0.1:{port}")
            assert (client.lookup(PLAIN).tokens, client.lookup(EVERYTHING).tokens) == (12, 0)


@pytest.mark.parametrize("bind", [None, "tcp://127.0.0.1:*"])
def test_the_first_call_after_a_restart_is_answered(serve, connect, bind):
    service = serve(bind=bind)
    clients = [connect(service.endpoint), connect(service.endpoint, outage_is_miss=True)]
    assert [client.lookup(PLAIN).tokens for client in clients] == [12, 12]
    service.kill()
    service.start()
    assert [client.lookup(PLAIN).tokens for client in clients] == [12, 12]


def test_a_call_in_flight_outlives_a_restart(serve, connect):
    service = serve()
    client = connect(service.endpoint)
    client.hello()
    restart = threading.Timer(0.2, lambda: (service.kill(), service.start()))
    with service.frozen():
        restart.start()
        assert client.lookup(PLAIN).tokens == 12
        restart.join()


def test_a_server_restarted_under_other_settings_is_noticed(serve, connect):
    service = serve()
    client = connect(service.endpoint, outage_is_miss=True)
    assert client.lookup(PLAIN).tokens == 12
    service.stop()
    service.config.write_text(service.config.read_text() + "world_size = 2\n")
    service.start()
    with pytest.raises(MismatchError, match="world_size"):
        client.lookup(PLAIN)


def test_only_an_outage_counts_as_a_miss_and_only_if_asked(serve, connect):
    service = serve()
    # Were the miss to wait for this deadline, the test would time out.
    lenient = connect(service.endpoint, timeout=3600, outage_is_miss=True)
    with pytest.raises(IdentityError):
        lenient.lookup(PLAIN.replace(extra={"steering": 1}))
    with service.frozen():
        assert lenient.lookup(PLAIN, timeout=0.1) == Hit()
    service.kill()
    assert lenient.lookup(PLAIN) == Hit() and lenient.lookup_batch([PLAIN] * 2) == [Hit()] * 2
    assert lenient.outages == {"timeout": 1, "unreachable": 2}
    with pytest.raises(UnavailableError):
        lenient.keys(PLAIN, timeout=0.1)
    with pytest.raises(UnavailableError, match="start `keyengine serve`"):
        connect(service.endpoint, timeout=1).lookup(PLAIN)


def test_failed_calls_leak_no_descriptor(connect, short_path):
    before = len(os.listdir("/proc/self/fd"))
    client = connect(f"ipc://{short_path}/none", outage_is_miss=True)
    for _ in range(1500):
        assert client.lookup(PLAIN) == Hit()
    assert client.outages == {"unreachable": 1500}
    client.close()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_wrong_arguments_are_refused(connect, engine, short_path):
    endpoint = f"ipc://{short_path}/none"
    for options in ({"timeout": 0}, {"timeout": float("nan")}, {"timeout": None}, {"key": "k"}):
        with pytest.raises(ConfigError):
            connect(endpoint, **options)
    with pytest.raises(ConfigError, match="pass a KeyEngine"):
        connect(endpoint, engine={"model": "m"})
    with Client(engine, endpoint) as closed:
        pass
    with pytest.raises(ConfigError, match="closed"):
        closed.hello()


def test_a_client_that_is_never_closed_hangs_neither_a_collection_nor_the_exit(serve):
    service = serve()
    program = f"""if True:
        import gc
        from keyengine import KeyEngine
        from keyengine.wire import Client
        for _ in range(100):
            client = Client(KeyEngine({str(service.config)!r}), {service.endpoint!r}, timeout=30)
            client.cycle = client
            client.hello()
            gc.collect()
    """
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_forked_child_can_use_its_parents_client(serve, engine, store):
    fill(engine, store, engine.keys(PLAIN))
    with Client(engine, serve().endpoint, timeout=30) as client:
        client.hello()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            tokens = 0
            try:
                tokens = client.lookup(PLAIN).tokens
                client.close()
            finally:
                os._exit(tokens)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 16
        assert client.lookup(PLAIN).tokens == 16


def test_async_calls_run_together_and_can_be_cancelled(serve, engine, store):
    service = serve()
    fill(engine, store, engine.keys(PLAIN))

    async def scenario():
        async with AsyncClient(engine, service.endpoint, timeout=30) as client:
            await client.hello()
            with service.frozen():
                stuck = [asyncio.create_task(client.lookup(PLAIN)) for _ in range(40)]
                await asyncio.sleep(0.05)  # which returns only if they leave the loop free
                with pytest.raises(UnavailableError, match="deadline"):
                    await client.lookup(PLAIN, timeout=0.05)  # it never gets its turn
                for task in stuck:
                    task.cancel()
                await asyncio.wait(stuck)
            calls = [client.lookup(Request(PROMPT[: n % 17])) for n in range(500)]
            return [hit.tokens for hit in await asyncio.gather(*calls)]

    assert asyncio.run(scenario()) == [n % 17 // 4 * 4 for n in range(500)]
