"""One behaviour suite, on a directory, a Redis server, a Redis cluster and S3."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyengine import ConfigError, Request, StoreError, tenant_handle
from keyengine.stores import Hit, erase, inventory, lookup, open_store, read_name
from migrate.fleet import StockWriter
from stores.kit import TARGETS, P, copy_a_batch, legacy_names, names_of
from support import RedisServer, free_port, make_engine, wait_until


@pytest.fixture
def store_url(any_store_url):
    return any_store_url


@pytest.fixture
def store(store_url):
    with open_store(store_url) as opened:
        yield opened


@pytest.mark.parametrize("target", TARGETS)
def test_put_get_scan_delete(store, target):
    first, second, *_ = names_of(Request(P, cache_salt="a"), target=target)
    store.put(first, b"old")
    store.put(first, b"\0payload")
    assert store.contains([first, second]) == [True, False] and store.contains([]) == []
    assert (store.get(first), store.get(second)) == (b"\0payload", None)
    [(entry, name)] = store.scan()
    assert (entry.name, entry.size, name.schema) == (first, 8, 2)
    assert (name.spelling, name.tenant) == (target, tenant_handle("a"))
    store.delete([entry, entry])
    assert list(store.scan()) == []


@pytest.mark.parametrize(
    ("path", "identity"),
    [
        ("inprocess", {"tags": {"é": "..x+ y?versionId=1"}}),
        ("inprocess", {"tags": {"é": "../x y"}}),
        ("mp", {"cache_salt": "租 %"}),
        ("mp", {"cache_salt": "halfmetadata"}),
    ],
)
def test_lmcache_s_own_layout_is_read(store, store_url, path, identity):
    is_lost_in_s3 = store_url.startswith("s3:") and "/" in str(identity)
    names = legacy_names(path, **identity)
    StockWriter(store_url, path).write({names[0]: b"kv"})
    assert store.contains(names[:2]) == [not is_lost_in_s3, False]
    [(entry, name)] = store.scan()
    assert store.read(entry) == StockWriter.whole(b"kv", path)
    assert store.get(names[0]) == (None if is_lost_in_s3 else store.read(entry))
    listed, model = (store.flatten(text).get(entry.form, text) for text in (names[0], "org/vlm"))
    assert (entry.name, name.schema, name.namespace) == (listed, 1, model)
    assert store.find([entry.name], [entry.form]) == [entry]


def test_a_tag_never_finds_the_entry_of_one_that_is_stored_alike(redis_server, tmp_path):
    for url, written, asked in ((redis_server.url, "a", "akv_bytes"), (tmp_path, "a/b", "a-b")):
        plain, tagged, lookalike = (legacy_names(tags={"t": t})[0] for t in ("x", written, asked))
        StockWriter(url, local_disk=True).write({plain: b"kv", tagged: b"kv"})
        assert open_store(url).contains([plain, lookalike]) == [True, False]


def test_half_a_redis_pair_is_no_hit(redis_server):
    names = legacy_names()
    redis_server.client.mset({names[0] + "metadata": "h", names[1] + "kv_bytes": "kv"})
    store = open_store(redis_server.url)
    assert store.contains(names[:2]) == [False, False] and store.find(names[:2]) == [None, None]


def test_other_applications_redis_keys_are_listed_as_unrecognised(redis_server, redis_cluster):
    for server in (redis_server, redis_cluster):
        server.client.rpush(legacy_names()[0], "a list")
        server.client.set(b"\xff\0\xfe", "binary")
        assert [name for _, name in open_store(server.url).scan()] == [None, None]


@pytest.mark.parametrize("name", ["../escape", ".keyengine", "", "x@1@0@zz@half"])
def test_only_an_entry_s_name_can_be_written(store, name):
    with pytest.raises(StoreError, match="not an entry's name"):
        store.put(name, b"x")


@pytest.mark.parametrize("tag", ["x" * 4000, "x" * 400, "a\0b"])
def test_a_name_that_no_file_can_have_is_a_miss(store, tag):
    assert store.contains(legacy_names(tags={"t": tag})[:1]) == [False]


def test_a_reader_never_sees_part_of_a_write(store):
    name, payloads = names_of()[0], [bytes([n]) * 200_000 for n in range(2)]
    store.put(name, payloads[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.put(name, payloads[n % 2]) for n in range(30)])
        while not writing.done():
            assert store.get(name) in payloads
        writing.result()


@pytest.mark.parametrize("target", TARGETS[:2])
def test_copy(store, store_url, target):
    old, new, writer = legacy_names(), names_of(target=target), StockWriter(store_url)
    writer.write(dict.fromkeys(old[:3], b"first"))
    sources = store.find(old[:3])
    with store.lock():
        assert store.copy([(sources[1], new[1])]) == ["copied"]
        store.delete(sources[2:])
        assert store.copy(list(zip(sources, new, strict=False))) == ["copied", "exists", "gone"]
    writer.write({old[0]: b"second"})
    assert store.get(new[0]) == StockWriter.whole(b"first") != store.get(old[0])
    assert store.find(new[:1])[0].version == sources[0].version != store.find(old[:1])[0].version
    assert store.contains(new[:3]) == [True, True, False]


@pytest.mark.parametrize("server", ["redis_server", "redis_cluster"])
@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_copy_expires_with_its_source(request, server, target):
    server, old, new = (
        request.getfixturevalue(server),
        legacy_names()[0],
        names_of(target=target)[0],
    )
    for part in ("metadata", "kv_bytes"):
        server.client.set(old + part, part, ex=1000)
    store = open_store(server.url)
    store.copy([(store.find([old])[0], new)])
    assert 0 < server.client.ttl(new + ("" if target == "native" else "kv_bytes")) <= 1000


def test_only_the_version_that_was_listed_is_copied(store, store_url):
    old, new, writer = legacy_names(), names_of(target=TARGETS[1]), StockWriter(store_url)
    writer.write(dict.fromkeys(old[:2], b"first"))
    listed = {name.hash: entry for entry, name in store.scan()}
    sources = [listed[read_name(name).hash] for name in old[:2]]
    writer.write({old[0]: b"another"})
    with store.lock():
        assert store.copy(list(zip(sources, new, strict=False))) == ["gone", "copied"]
    assert [store.get(name) for name in new[:2]] == [None, StockWriter.whole(b"first")]


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_entry_is_none_and_blocks_no_copy(store, store_url, target):
    empty, full, *_ = legacy_names("mp")
    new = names_of(target=target)[0]
    StockWriter(store_url, "mp").write({empty: b"", full: b"kv"})
    store.put(new, b"")
    assert store.contains([empty, new, full]) == [False, False, True]
    assert store.find([empty, new]) == [None, None]
    listed = {entry.name: (entry, name) for entry, name in store.scan()}
    assert [each for each, (_, name) in listed.items() if name] == [full]
    with store.lock():
        assert store.copy([(listed[empty][0], new)]) == ["gone"]
        assert store.copy([(listed[full][0], new)]) == ["copied"]
    assert store.get(new) == b"kv"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_processes_describe_and_copy_under_one_lock(store, store_url, method):
    old, new = legacy_names(), names_of()
    StockWriter(store_url, local_disk=True).write({name: name.encode() for name in old})
    new_names = {read_name(name).hash: new_name for name, new_name in zip(old, new, strict=True)}
    items = [item for batch in store.listing() for item in batch]
    jobs = [(store.reopener(), items[start::2], new_names) for start in range(2)]
    with store.lock(), multiprocessing.get_context(method).Pool(2) as workers:
        outcomes = workers.starmap(copy_a_batch, jobs)
    assert [*outcomes[0], *outcomes[1]] == ["copied"] * len(old)
    assert list(map(store.get, new)) == list(map(store.get, old))


def test_records_are_not_entries(store):
    store.write_record("a", b"1")
    assert (store.record_names(), store.read_record("a"), list(store.scan())) == (["a"], b"1", [])
    store.write_record("a", None)
    assert (store.record_names(), store.read_record("a")) == ([], None)


@pytest.mark.parametrize(
    "state", [{"format": 1, "schema": 3}, {"format": 2}, [], {"format": 1, "x": 1}]
)
def test_a_store_of_an_unknown_version_is_refused(store, store_url, state):
    store.write_record("state", json.dumps(state).encode())
    with pytest.raises(StoreError, match="upgrade keyengine|damaged"):
        open_store(store_url)


HOLD_LOCK = """
import sys
from keyengine.stores import open_store
with open_store(sys.argv[1]).lock():
    print("held", flush=True)
    sys.stdin.read()
"""


def test_the_lock_keeps_a_second_runner_out_until_its_holder_dies(store, store_url):
    def can_lock():
        try:
            with store.lock() as check:
                check()
        except StoreError as error:
            assert error.reason == "locked"
            return False
        return True

    command = [sys.executable, "-P", "-c", HOLD_LOCK, store_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert not can_lock()
        holder.kill()
    wait_until(can_lock, "the dead runner's lock to end", seconds=5)


@pytest.mark.parametrize(
    "settings",
    [
        {"target": "native", "layers": 2, "kv_groups": 2},
        {"target": "lmcache-inprocess", "layers": 2},
        {"target": "lmcache-mp", "kv_groups": 2},
    ],
    ids=lambda settings: settings["target"],
)
def test_lookup_counts_a_chunk_only_if_every_shard_has_it(store, settings):
    names = names_of(world_size=2, **settings)
    engine, per_chunk = make_engine(chunk_size=8, world_size=2, **settings), len(names) // 10
    chains = engine.plan(Request(P)).reads
    assert lookup(engine, store, chains) == Hit() and len(set(names)) == len(names) >= 40
    for name in names:
        store.put(name, b"kv")
    assert lookup(engine, store, chains) == Hit(80, 10, 2)
    store.delete(store.find([names[9 * per_chunk - 1]]))
    assert lookup(engine, store, chains) == Hit(64, 8, 2)


def test_dual_pins_the_longer_chain(store, store_url):
    engine = make_engine(chunk_size=8, phase="dual", legacy={"vllm": False})
    clean = engine.derive(legacy={"clean_for": engine.namespace_id})
    StockWriter(store_url).write(dict.fromkeys(legacy_names()[:3], b"kv"))
    store.put(names_of()[0], b"kv")

    def hit(engine, **identity):
        return lookup(engine, store, engine.plan(Request(P, **identity)).reads)

    assert (hit(clean), hit(engine), hit(clean, lora="a")) == (Hit(24, 3, 1), Hit(8, 1, 2), Hit())
    for name in names_of()[:3]:
        store.put(name, b"kv")
    assert hit(clean) == Hit(24, 3, 2)


def test_holdings_and_erasing(store, store_url):
    for target in TARGETS:
        for salt, revision in (("a", "1"), ("a", "2"), ("b", "1"), (None, "1")):
            store.put(
                names_of(Request(P, cache_salt=salt), target=target, revision=revision)[0], b"kv"
            )
    StockWriter(store_url, "mp").write({legacy_names("mp", cache_salt="a")[0]: b"old"})
    StockWriter(store_url).write_foreign("notes.txt")
    first, a, b = make_engine(chunk_size=8, revision="1").namespace_id, *map(tenant_handle, "ab")

    def held():
        return {
            (h.schema, h.namespace, h.tenant): (h.entries, h.bytes)
            for h in inventory.holdings(store)
        }

    others = {(None, None, None): (1, 7)}
    assert len(held()) == 6
    assert held()[1, "org/vlm", a] == (1, 3)
    assert erase(store, tenant=a).entries == 7
    assert held() == others | {(2, first, b): (3, 6), (2, first, None): (3, 6)}
    assert erase(store, namespace=first).entries == 6
    assert held() == others


def test_a_store_that_cannot_be_opened_says_why_and_hides_the_password(tmp_path):
    with pytest.raises(StoreError, match="No such file"):
        open_store(tmp_path / "missing")
    with pytest.raises(ConfigError, match="scheme gs://"):
        open_store("gs://bucket")
    with pytest.raises(StoreError, match="refused") as refusal:
        open_store(f"redis://user:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(refusal.value)


def test_an_outage_is_an_error_not_a_miss(tmp_path):
    server, names = RedisServer(tmp_path / "redis"), names_of()
    try:
        stores = open_store(server.url), open_store(tmp_path / "store", create=True)
        server.kill()
        os.rmdir(tmp_path / "store")
        for store in stores:
            with pytest.raises(StoreError, match="cannot read the store"):
                store.contains(names)
        server.start()
        assert stores[0].contains(names[:1]) == [False]
    finally:
        server.kill()
