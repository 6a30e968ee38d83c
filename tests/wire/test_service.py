"""The server, run from Python."""

import socket
import threading
from urllib.request import ProxyHandler, build_opener

import pytest

from keyengine import ConfigError, Request
from keyengine.stores import open_store
from keyengine.wire import Client, LookupServer
from support import free_port, make_engine

ENGINE = make_engine(chunk_size=4)
REQUEST = Request(range(12))


def test_it_answers_from_a_thread_until_it_is_stopped(store_url):
    port = free_port()
    with (
        open_store(store_url) as store,
        LookupServer(ENGINE, store, "tcp://127.0.0.1:*", metrics=("127.0.0.1", port)) as server,
    ):
        store.put(str(ENGINE.keys(REQUEST)[0]), b"kv")
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with Client(ENGINE, server.endpoint) as client:
                assert client.lookup(REQUEST).tokens == 4
            with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
                assert b"keyengine_lookups_total 1.0" in page.read()
        finally:
            server.stop()
            thread.join()
    with socket.socket() as probe, pytest.raises(ConnectionRefusedError):
        probe.connect(("127.0.0.1", port))


def test_a_wrong_argument_is_named(tmp_path):
    store = open_store(tmp_path)
    endpoint = "tcp://127.0.0.1:*"
    with pytest.raises(ConfigError, match="pass open_store"):
        LookupServer(ENGINE, str(tmp_path), endpoint)
    with pytest.raises(ConfigError, match="pass a list"):
        LookupServer(ENGINE, store, endpoint, allow_clients="keys")
    with pytest.raises(ConfigError, match="threads must be"):
        LookupServer(ENGINE, store, endpoint, threads=-1)
