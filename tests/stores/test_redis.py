"""Redis as it is really run: full, evicting, behind an ACL, or shared under a key prefix."""

import os

import pytest

from keyengine import Request, StoreError, tenant_handle
from keyengine.stores import Room, erase, open_store, read_name
from keyengine.stores.erasures import read_erasures
from migrate.fleet import StockWriter
from stores.kit import P, legacy_names, names_of


@pytest.fixture(params=["redis_server", "redis_cluster"])
def server(request):
    """Its limits and users are put back afterwards."""
    server = request.getfixturevalue(request.param)
    yield server
    on_each_node(server, "CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction")
    on_each_node(server, "ACL", "DELUSER", "app")


def nodes_of(server):
    return getattr(server, "nodes", [server])


def on_each_node(server, *command):
    for node in nodes_of(server):
        node.client.execute_command(*command)


def as_user(server, *rules):
    on_each_node(server, "ACL", "SETUSER", "app", "on", ">pw", *rules)
    return open_store(server.url.replace("//", "//app:pw@"))


def test_a_user_who_may_run_nothing_dangerous_can_do_it_all(server):
    store = as_user(server, "~*", "&keyengine:*", "+@all", "-@dangerous")
    old, new = legacy_names(), names_of()
    StockWriter(server.url).write(dict.fromkeys(old, b"kv"))
    with store.lock():
        store.write_record("a", b"1")
        assert store.copy(list(zip(store.find(old), new, strict=True))) == ["copied"] * len(old)
    assert len(list(store.scan())) == 2 * len(old)
    assert store.room() == Room(is_known=False)


def test_what_an_acl_denies_is_an_error_that_says_so(server):
    store = as_user(server, "resetchannels", "~keyengine:*", "+@all")
    with pytest.raises(StoreError, match=r"&keyengine:\*"), store.lock():
        pass
    with pytest.raises(StoreError, match="permission") as refusal:
        store.contains(legacy_names("mp", cache_salt="acme"))
    assert "acme" not in str(refusal.value)


def test_on_a_full_redis_all_that_frees_memory_still_works(server):
    old, new = legacy_names(), names_of(Request(P, cache_salt="acme"))
    StockWriter(server.url).write(dict.fromkeys(old, b"kv"))
    store = open_store(server.url)
    store.put(new[0], b"kv")
    on_each_node(server, "CONFIG", "SET", "maxmemory", 1)
    assert store.room() == Room(free_bytes=0)
    with store.lock():
        with pytest.raises(StoreError, match="maxmemory") as refusal:
            store.copy([(store.find(old)[1], new[1])])
        for content in (b"first", b"second"):
            store.write_record("a", content)
        store.delete(store.find(old))
    assert (refusal.value.reason, store.read_record("a")) == ("store_full", b"second")
    assert erase(store, salt="acme").entries == 1 and list(store.scan()) == []


def test_the_room_says_what_is_evicted(server):
    store = open_store(server.url)
    assert store.room() == Room()
    on_each_node(server, "CONFIG", "SET", "maxmemory", 100 << 20)
    for policy, may_evict_records in (("volatile-lru", False), ("allkeys-lfu", True)):
        on_each_node(server, "CONFIG", "SET", "maxmemory-policy", policy)
        room = store.room()
        assert (room.eviction, room.may_evict_records) == (policy, may_evict_records)
        assert 80 << 20 < room.free_bytes / len(nodes_of(server)) < 100 << 20


@pytest.mark.parametrize("size", [128, 4000, 65_536, 1_000_000])
def test_the_cost_of_a_copy_is_near_what_redis_spends(redis_server, size):
    old, new = legacy_names()[0], names_of(target="lmcache-inprocess")[0]
    StockWriter(redis_server.url).write({old: os.urandom(size)})
    store = open_store(redis_server.url)
    [source] = store.find([old])
    store.copy([(source, new)])
    spent = sum(map(redis_server.client.memory_usage, redis_server.client.keys("ke2.*")))
    assert 0.95 * spent <= store.copy_cost(source) <= 1.3 * spent + 256


@pytest.mark.parametrize("use", ["check", "write", "read", "list"])
def test_records_that_are_evicted_under_the_lock_are_missed(server, use):
    store = open_store(server.url)
    store.write_record("earlier", b"1")
    with store.lock() as check:
        uses = {
            "check": check,
            "write": lambda: store.write_record("later", b"2"),
            "read": lambda: store.read_record("earlier"),
            "list": store.record_names,
        }
        uses[use]()
        server.client.delete("keyengine:records")
        with pytest.raises(StoreError, match="evicted") as loss:
            uses[use]()
    assert loss.value.reason == "records_lost"


def test_a_key_prefix_is_a_store_of_its_own(server):
    old = legacy_names("mp", cache_salt="acme")[0]
    new = names_of(Request(P, cache_salt="acme"), target="lmcache-mp")[0]
    for prefix in ("p*", "prod"):
        server.client.set(f"{prefix}@{old}", prefix)
    whole, ours, theirs = (
        open_store(server.url + query) for query in ("", "?key_prefix=p*", "?key_prefix=prod")
    )
    [(source, name)] = ours.scan()
    assert (source.name, name.namespace, whole.contains([old])) == (old, "org/vlm", [False])
    ours.copy([(source, new)])
    ours.write_record("a", b"1")
    assert (server.client.get(f"p*@{new}"), ours.get(new), theirs.get(new)) == (b"p*", b"p*", None)
    assert [store.record_names() for store in (whole, ours, theirs)] == [[], ["a"], []]
    assert (ours.read_record("a"), theirs.read_record("a")) == (b"1", None)


def test_entries_under_any_key_prefix_are_counted_and_erased(redis_server):
    request = Request(P, cache_salt="metadata")
    names = [
        legacy_names("mp", cache_salt="metadata")[0],
        names_of(request, target="lmcache-mp")[0],
    ]
    redis_server.client.mset({f"v1.prod@{name}": "kv" for name in names})
    store, tenant = open_store(redis_server.url), tenant_handle("metadata")
    assert {(name.namespace, name.tenant) for _, name in store.scan()} == {
        ("v1.prod@org/vlm", tenant),
        (read_name(names[1]).namespace, tenant),
    }
    assert erase(store, tenant=tenant).entries == 2
    prefixed = open_store(f"{redis_server.url}?key_prefix=v1.prod")
    assert list(store.scan()) == [] and read_erasures(prefixed).covers(tenant, "0" * 16)


def test_a_copy_completes_half_a_pair(server):
    old, new = legacy_names()[:2], names_of(target="lmcache-inprocess")[:2]
    StockWriter(server.url).write(dict.fromkeys(old, b"kv"))
    server.client.set(new[0] + "kv_bytes", "stale")
    server.client.set(new[1] + "metadata", "stale")
    store = open_store(server.url)
    assert store.copy(list(zip(store.find(old), new, strict=True))) == ["copied", "copied"]
    assert list(map(store.get, new)) == [StockWriter.whole(b"kv")] * 2
