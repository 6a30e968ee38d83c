"""Fixtures for the tests that run LMCache. A test module imports the ones that it uses."""

import pytest

from engines.lmcache.mp_server import MPServer
from engines.lmcache.rig import CHUNK, Engine
from engines.vllm.builders import RELEASE
from keyengine.stores import open_store
from support import wait_until

_servers = {}


def _shared_server(request, tmp_path_factory, *flags):
    # pytest makes a fixture anew for each module that imports it, and a server is slow to start.
    if flags not in _servers:
        store = tmp_path_factory.mktemp("mp") / "store"
        _servers[flags] = MPServer(store, CHUNK, transfer_mode="auto", flags=flags)
        request.config.add_cleanup(_servers[flags].stop)
    return _servers[flags]


@pytest.fixture(scope="session")
def mp_server(request, tmp_path_factory):
    return _shared_server(request, tmp_path_factory)


@pytest.fixture(scope="session")
def separating_server(request, tmp_path_factory):
    """A second server. Its flag matters only to a model with several KV groups."""
    return _shared_server(request, tmp_path_factory, "--separate-object-groups")


@pytest.fixture(params=["inprocess", "mp"])
def path(request):
    return request.param


@pytest.fixture
def folder(request, path, tmp_path):
    """The directory behind the cache."""
    return request.getfixturevalue("mp_server").folder if path == "mp" else tmp_path / "store"


@pytest.fixture
def start(request, path, folder, monkeypatch):
    """Starts engines that share one cache. `config` is the keyengine config."""
    if path == "mp":
        where = request.getfixturevalue("mp_server").options
    else:
        where = {"lmcache.remote_url": f"fs://127.0.0.1:0{folder}"}
        # Engines cannot share legacy entries under the default hash without PYTHONHASHSEED.
        where["lmcache.pre_caching_hash_algorithm"] = "sha256_cbor"
        if RELEASE < (0, 32):  # nor, there, under any other
            monkeypatch.setenv("PYTHONHASHSEED", "0")
    engines = []

    def start_engine(options=None, config=None, **settings):
        ours = {} if config is None else {"keyengine.config": config}
        engines.append(Engine(path, where | ours | (options or {}), **settings))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


@pytest.fixture
def cold():
    """An engine with no cache of any kind."""
    return Engine()


def wait_for_store(engine, folder, request):
    """Returns the request's names, once all of them are in the directory."""
    keys = engine.connector.adapter.engine
    names = keys.stored_names(keys.keys(request), all_shards=True)
    with open_store(folder) as store:
        wait_until(lambda: all(store.contains(names)), "entries under keyengine's names")
    return names
