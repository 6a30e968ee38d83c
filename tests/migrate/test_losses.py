"""A store that is full, evicts or loses its records, and tenants that are erased."""

import pytest

from keyengine import KeyEngineError, MigrationError, Request
from keyengine.stores import erase, open_store
from keyengine.stores.redis import RedisStore
from migrate.fleet import Deployment, as_log, contents, plain_records, reasons, warnings
from support import run_cli

P = list(range(16))


def limit_memory(server, room, policy="noeviction"):
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + room)


@pytest.fixture
def big(own_redis, tmp_path):
    """100 entries of 50 kB."""
    site = Deployment(own_redis.url, tmp_path, plain_records(10, 10))
    site.writer.write(dict.fromkeys(contents(site.url), bytes(50_000)))
    return site


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_the_room_is_checked_first(own_redis, big, policy):
    legacy = contents(big.url)
    limit_memory(own_redis, 3_000_000, policy)
    printed = run_cli(*big.arguments("plan"), status=1).stdout
    assert "apply would refuse" in printed
    assert ("may evict its records" in printed) == (policy != "noeviction")
    with pytest.raises(MigrationError, match="nothing was promoted"):
        big.apply()
    assert contents(big.url) == legacy and big.migration().status().pending
    assert big.apply_log(plain_records(2, 10)).promoted.entries == 20  # only what moves needs room
    limit_memory(own_redis, 7_000_000, policy)
    assert big.apply_log(plain_records(10, 10)).promoted.entries == 80


def test_a_full_redis_still_withdraws_and_rolls_back(own_redis, big):
    legacy = contents(big.url)
    big.apply()
    own_redis.client.config_set("maxmemory", 1)
    assert big.apply_log([plain_records(1, 10)[0] | {"lora": "A"}]).withdrawn == 10
    assert big.migration().rollback().removed.entries == 90
    assert contents(big.url) == legacy


def test_records_evicted_during_apply_stop_it(redis_server, tmp_path):
    site = Deployment(redis_server.url, tmp_path, plain_records(2, 2))

    def evict(stage, done, total):
        if stage == "promoting":
            redis_server.client.delete("keyengine:records")

    with pytest.raises(KeyEngineError, match="evicted or deleted during this run"):
        site.apply(progress=evict)
    assert not site.migration().verify().passed


def test_records_evicted_after_apply_fail_verify_and_rollback(redis_server, tmp_path):
    site = Deployment(redis_server.url, tmp_path, plain_records(2, 2))
    site.apply()
    redis_server.client.delete("keyengine:records")
    assert "lost its records" in run_cli(*site.arguments("verify"), status=1).stderr
    assert "journal was evicted" in run_cli(*site.arguments("rollback"), status=1).stderr
    assert "records were lost" in warnings(site.migration().plan(as_log(plain_records(2, 2))))
    erase(open_store(site.url), namespace=site.engine.namespace_id)
    site.migration().rollback()
    assert site.apply().promoted.entries == 4


@pytest.mark.parametrize("content", [None, b"junk"], ids=["lost", "damaged"])
def test_a_journal_without_one_of_its_pages(deploy, content):
    site = deploy(plain_records(2, 2))
    store = open_store(site.url)
    site.apply_log(plain_records(1, 2))
    site.apply_log(plain_records(2, 2))
    last = max(name for name in store.record_names() if name.startswith("journal-"))
    store.write_record(last, content)
    for step in (site.migration().verify, site.apply, site.migration().rollback):
        with pytest.raises(MigrationError, match="1 page.s. of the journal .* lost or damaged"):
            step()
    assert [site.cached(each) for each in site.requests] == [[False] * 2, [True] * 2]
    erase(store, namespace=site.engine.namespace_id)
    site.migration().rollback()
    assert site.apply().promoted.entries == 4


@pytest.mark.parametrize("victim", ["evicted source", "rewritten source", "evicted target"])
def test_an_eviction_during_verify_is_no_damage(redis_server, tmp_path, monkeypatch, victim):
    site = Deployment(redis_server.url, tmp_path, plain_records(1, 1))
    site.apply()
    [request], checksum = site.requests, RedisStore.checksum

    def disturbed(store, entry):
        if victim == "rewritten source":
            site.writer.write(dict.fromkeys(site.engine.legacy_keys(request), b"newer"))
        elif victim == "evicted source":
            site.evict(request)
        else:
            redis_server.client.delete(*site.engine.keys(request).texts())
        return checksum(store, entry)

    monkeypatch.setattr(RedisStore, "checksum", disturbed)
    result = site.migration().verify()
    expected = (1, 0) if victim == "evicted target" else (0, 1)
    assert (result.damaged, result.equal, result.missing, result.not_comparable) == (
        0,
        0,
        *expected,
    )


def test_an_empty_file_is_not_promoted_and_blocks_nothing(deploy):
    site = deploy(plain_records(2, 1))
    hollow, sound = site.requests
    (site.url / f"{site.engine.legacy_keys(hollow)[0].replace('/', '-SEP-')}.data").write_bytes(b"")
    (site.url / site.engine.keys(sound).texts()[0]).write_bytes(b"")
    assert site.apply().promoted.entries == 1
    assert site.cached(hollow) + site.cached(sound) == [False, True]
    assert site.migration().verify().equal == 1


@pytest.mark.parametrize("was_promoted", [False, True])
def test_an_erased_tenant_does_not_come_back(any_store_url, tmp_path, was_promoted):
    records = [{"tokens": P, "cache_salt": "acme"}, {"tokens": P[::-1], "cache_salt": "globex"}]
    site = Deployment(any_store_url, tmp_path, records)
    if was_promoted:
        site.apply()
    erase(open_store(site.url), salt="acme")
    if was_promoted:
        result = site.migration().verify()
        assert (result.passed, result.erased, result.equal) == (True, 2, 2)
        site.migration().rollback()
    site.writer.write(dict.fromkeys(site.engine.legacy_keys(Request(P)), b"acme's"))
    assert reasons(site.apply()) == {"erased": 2}
    assert [site.cached(each) for each in site.requests] == [[False] * 2, [True] * 2]
