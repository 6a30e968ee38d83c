# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Stock LMCache fills a real bucket, and serves what `migrate` copied there, on both paths."""

import importlib.util
import json

import pytest

from engines.lmcache.fixtures import cold
from engines.lmcache.mp_server import MPServer
from engines.lmcache.rig import CHUNK, Engine, check, prompt
from engines.vllm.builders import VLM
from keyengine.logs import LogWriter
from keyengine.stores import lookup, open_store
from seaweed import ACCESS_KEY, REGION, SECRET_KEY, Seaweed
from support import run_cli, skip_unless, wait_until

# With keys given, LMCache's client asks no file and no metadata service for any.
S3_OPTIONS = {
    "s3_region": REGION,
    "disable_tls": True,
    "s3_prefer_http2": False,
    "s3_num_io_threads": 1,
    "aws_access_key_id": ACCESS_KEY,
    "aws_secret_access_key": SECRET_KEY,
}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    for package in ("awscrt", "boto3"):
        skip_unless(importlib.util.find_spec(package), f"{package} is not installed")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"), for_lmcache=True)
    with server.as_the_endpoint():
        yield server
    server.kill()


class MPServerOnS3(MPServer):
    def __init__(self, folder, endpoint):
        self._adapter = json.dumps(S3_OPTIONS | {"type": "s3", "s3_endpoint": endpoint})
        super().__init__(folder, CHUNK, transfer_mode="auto")

    def start(self):
        self._command[self._command.index("--l2-adapter") + 1] = self._adapter
        super().start()


@pytest.fixture(params=["inprocess", "mp"])
def start(request, bucket, tmp_path, monkeypatch):
    """Starts engines whose cache is the bucket."""
    path, endpoint, engines = request.param, f"s3://127.0.0.1:{bucket.port}", []
    bucket.flush()
    if path == "mp":
        server = MPServerOnS3(tmp_path / "unused", endpoint)
        request.addfinalizer(server.stop)
        where = server.options
    else:
        monkeypatch.setenv("PYTHONHASHSEED", "0")
        where = {
            "lmcache.remote_url": endpoint,
            "lmcache.extra_config": S3_OPTIONS | {"save_chunk_meta": False},
            "lmcache.pre_caching_hash_algorithm": "sha256_cbor",
        }

    def start_engine(options=None, **settings):
        engines.append(Engine(path, where | (options or {}), **settings))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


def test_lmcache_serves_the_objects_that_migrate_promoted(start, cold, bucket, tmp_path):
    log, config = tmp_path / "log", tmp_path / "keyengine.toml"
    logged, unlogged = [prompt(70), prompt(10, ("a", 90))], prompt(70)
    stock = start(stock=True)
    for request in (unlogged, *logged):
        assert check(stock, cold, request) == 0
        stock.flush()
    native = start({"keyengine.write_config": str(config)})
    keys = native.connector.adapter.engine
    store = open_store(bucket.url)

    def cached(request, chain_of):
        return lookup(keys, store, [chain_of(request)]).tokens

    wait_until(lambda: cached(logged[1], keys.legacy_keys) == 96, "the legacy objects")
    model = VLM if native.path == "mp" else VLM.replace("/", "_")
    assert {key.partition("@")[0] for key in set(bucket.keys())} == {model}
    with LogWriter(log) as writer:
        for request in logged:
            writer.write(request)
    where = ["--config", config, "--store", bucket.url]
    run_cli("migrate", "apply", *where, "--log", log, "--trust-log")
    run_cli("migrate", "verify", *where)
    assert [cached(request, keys.keys) for request in (*logged, unlogged)] == [64, 96, 0]
    assert [check(native, cold, request) for request in (*logged, unlogged)] == [64, 96, 0]
    native.flush()
    wait_until(lambda: cached(unlogged, keys.keys) == 64, "what the connector itself stored")
