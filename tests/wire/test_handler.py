"""The protocol, with both ends joined in memory."""

import logging
import shutil

import pytest

from keyengine import IdentityError, LimitError, Media, ProducerError, Request, RequestError
from keyengine.stores import Hit
from keyengine.wire import MismatchError, ProtocolError, UnavailableError
from support import make_engine
from wire.kit import EVERYTHING, PROMPT, SALT, Joined, fill, pack, unpack

PLAIN = Request(PROMPT)


@pytest.fixture
def pair(engine, store):
    fill(engine, store, engine.keys(PLAIN), 3)
    fill(engine, store, engine.keys(EVERYTHING))
    return Joined(engine, engine, store)


def test_lookup_gives_the_longest_prefix_by_request_and_by_keys(pair, engine):
    for query in (PLAIN, engine.keys(PLAIN)):
        assert pair.lookup(query) == Hit(12, 3, 2)
    assert pair.lookup(EVERYTHING) == Hit(16, 4, 2)
    assert pair.lookup(Request([])) == pair.lookup(engine.keys(Request([]))) == Hit()


@pytest.mark.parametrize(
    ("change", "tokens"),
    [
        ({"cache_salt": "other"}, 0),
        ({"cache_salt": None}, 0),
        ({"lora": "sql"}, 0),
        ({"tags": {"team": "a", "tier": True, "share": 1.0, "beta": True}}, 0),
        ({"prompt_embeds": None}, 0),
        ({"mm": [Media("content:other", 4, 3)]}, 4),
        ({"request_configs": None}, 16),
    ],
)
def test_each_part_of_the_identity_reaches_the_server(pair, change, tokens):
    assert pair.lookup(EVERYTHING.replace(**change)).tokens == tokens


def test_a_chunk_counts_only_if_every_shard_has_it(store):
    engine = make_engine(chunk_size=4, world_size=2, worker_id=1, layers=3, kv_groups=2)
    pair, keys = Joined(engine, engine, store), engine.keys(PLAIN)
    fill(engine, store, keys)
    assert pair.lookup(PLAIN).tokens == pair.lookup(keys.for_shard(0, 2, 1)).tokens == 16
    store.delete(store.find([str(keys[2].for_shard(0, 1, 1))]))
    assert pair.lookup(PLAIN).tokens == pair.lookup(keys).tokens == 8


def test_keys_that_name_a_layer_are_looked_up_as_whole_chunks(pair, engine):
    assert pair.lookup(engine.keys(PLAIN).for_shard(layer=5)).tokens == 12


def test_keys_are_those_of_the_clients_own_rank(store):
    server = make_engine(chunk_size=4, world_size=4)
    client = server.derive(worker_id=3)
    assert Joined(client, server, store).keys(EVERYTHING) == client.keys(EVERYTHING)


def test_a_batch_answers_in_order_and_refuses_queries_one_by_one(pair, engine):
    counter = Request(PROMPT, mm=[Media("renderer0-mm-1-image-0", 0, 2)])
    unsendable = Request(PROMPT, extra={"steering": {1}})
    results = pair.lookup_batch([PLAIN, counter, unsendable, engine.keys(EVERYTHING), PROMPT])
    assert (results[0], results[3]) == (Hit(12, 3, 2), Hit(16, 4, 2))
    assert type(results[1]) is IdentityError and results[1].reason == "counter_id"
    assert type(results[2]) is type(results[4]) is RequestError
    assert pair.lookup_batch([]) == []


def test_a_malformed_query_does_not_spoil_its_batch(pair):
    call = pair.caller.lookup_batch([PLAIN, PLAIN])
    reply = pair.edited(call, lambda _, body: body["queries"][0]["request"].update(salt="x"))
    assert [each["op"] for each in reply["results"]] == ["error", "hit"]


def test_both_ends_cap_a_batch(pair):
    assert len(pair.lookup_batch([Request([])] * 1024)) == 1024
    with pytest.raises(LimitError, match="1,024"):
        pair.caller.lookup_batch([PLAIN] * 1025)
    call = pair.caller.lookup_batch([PLAIN] * 1024)
    assert pair.edited(call, lambda _, body: body["queries"].append({}))["kind"] == "limit"


@pytest.mark.parametrize(
    "place",
    [
        lambda header, body: header,
        lambda header, body: body,
        lambda header, body: body["settings"],
        lambda header, body: body["query"],
        lambda header, body: body["query"]["request"],
        lambda header, body: body["query"]["request"]["mm"][0],
        lambda header, body: body["query"]["request"]["lora"],
    ],
)
def test_an_unknown_field_is_refused_by_name_wherever_it_stands(pair, place):
    call = pair.caller.lookup(EVERYTHING)
    assert pair.edited(call, place)["op"] == "hit"
    reply = pair.edited(call, lambda *parts: place(*parts).update(steering=SALT))
    assert reply["reason"] == "unknown_field"
    assert "steering" in reply["message"] and SALT not in reply["message"]


@pytest.mark.parametrize(
    ("change", "reason", "said"),
    [
        ({"protocol": 2, "new": 1}, "protocol_mismatch", "protocol 2 and the server protocol 1"),
        ({"schema": 3}, "schema_mismatch", "schema 3 and the server schema 2"),
        ({"namespace": "0" * 16}, "namespace_mismatch", "0" * 16),
        ({"namespace": None}, "malformed", "no namespace"),
        ({"protocol": None}, "malformed", "protocol"),
    ],
)
def test_a_header_that_disagrees_is_refused(pair, change, reason, said):
    reply = pair.edited(pair.caller.lookup(PLAIN), lambda header, _: header.update(change))
    assert reply["reason"] == reason and said in reply["message"]


def test_no_field_of_the_header_or_the_settings_may_be_left_out(pair):
    call = pair.caller.lookup(PLAIN)
    for name in unpack(call.frames[0]):
        assert name in pair.edited(call, lambda header, _, name=name: header.pop(name))["message"]
    for name in unpack(call.frames[1])["settings"]:
        reply = pair.edited(call, lambda _, body, name=name: body["settings"].pop(name))
        assert name in reply["message"]


@pytest.mark.parametrize("body", [[], [b""], [b"\xc1"], [pack({"op": "evict"})], [b"", b"", b""]])
def test_a_broken_body_is_refused_under_its_calls_id(pair, body):
    call = pair.caller.lookup(PLAIN)
    with pytest.raises(ProtocolError):
        pair.caller.read(call, pair.handle([call.frames[0], *body]))


def test_a_query_cannot_hold_both_a_request_and_keys(pair, engine):
    keys = unpack(pair.caller.lookup(engine.keys(PLAIN)).frames[1])["query"]
    reply = pair.edited(pair.caller.lookup(EVERYTHING), lambda _, body: body["query"].update(keys))
    assert reply["reason"] == "malformed"


def test_a_client_takes_no_reply_but_that_to_its_call(pair):
    earlier, call = pair.caller.lookup(EVERYTHING), pair.caller.lookup(PLAIN)
    assert pair.caller.read(call, pair.handle(earlier.frames)) is None
    header, body = map(unpack, pair.handle(call.frames))
    for changed_header, changed_body, error in [
        ({"protocol": 2}, {}, MismatchError),
        ({"schema": 3}, {}, ProtocolError),
        ({"namespace": "0" * 16}, {}, ProtocolError),
        ({}, {"partial": True}, ProtocolError),
    ]:
        with pytest.raises(error):
            pair.caller.read(call, [pack(header | changed_header), pack(body | changed_body)])
    with pytest.raises(ProtocolError, match="another operation"):
        pair.caller.read(call, [pack(header), pack({"op": "hits", "results": []})])


def test_a_store_that_is_gone_is_an_outage_and_not_a_miss(pair, store):
    shutil.rmtree(store.url)
    for ask in (lambda: pair.lookup(PLAIN), lambda: pair.lookup_batch([PLAIN])):
        with pytest.raises(UnavailableError) as caught:
            ask()
        assert caught.value.reason == "store"


def test_stats_count_hits_by_schema_and_refusals_by_reason(store):
    native = make_engine(chunk_size=4, legacy={"pythonhashseed": 0})
    dual = native.derive(phase="dual", legacy={"clean_for": native.namespace_id})
    pair, moved = Joined(dual, dual, store), Request(PROMPT[:8])
    fill(dual, store, dual.legacy_keys(PLAIN))
    fill(dual, store, dual.keys(moved))
    uncovered = Request(PROMPT, extra={"steering": 1})
    results = pair.lookup_batch([PLAIN, moved, PLAIN.replace(lora="sql"), uncovered])
    assert results[:3] == [Hit(16, 4, 1), Hit(8, 2, 2), Hit()]
    stats = pair.stats()
    assert (stats.lookups, stats.calls) == (3, {"lookup_batch": 1})
    assert (stats.hits, stats.hit_tokens) == ({"1": 1, "2": 1}, {"1": 16, "2": 8})
    assert stats.refusals == {"uncovered_identity": 1}


class Careless:
    name, covers = "careless", ("extra.fault",)

    def extra_keys(self, request):
        if request.extra.get("fault") == "crash":
            raise KeyError(request.cache_salt)
        if "fault" in request.extra:
            raise RequestError(f"no {request.tokens[0]}", reason=request.extra["fault"])
        return []


def test_a_plugin_gets_no_secret_into_the_log_and_no_flood_into_the_labels(store, caplog):
    engine = make_engine(chunk_size=4, plugins=[Careless()])
    pair = Joined(engine, engine, store)
    call = pair.caller.lookup(Request(PROMPT, cache_salt=SALT))

    def ask(fault):
        return pair.edited(call, lambda _, b: b["query"]["request"].update(extra={"fault": fault}))

    with caplog.at_level(logging.WARNING):
        crashed = ask("crash")
        for fault in [SALT, *("x" * n + "y" * m for n in range(1, 11) for m in range(10))]:
            assert ask(fault)["reason"] == fault
    assert crashed["reason"] == ProducerError.reason and SALT not in crashed["message"]
    assert "producer" in caplog.text
    assert SALT not in caplog.text and str(PROMPT[0]) not in caplog.text
    refusals = pair.stats().refusals
    assert len(refusals) <= 65 and sum(refusals.values()) == 102 and SALT not in refusals


def test_a_bug_gets_a_reply_that_quotes_nothing(pair, store, monkeypatch, caplog):
    monkeypatch.setattr(store, "contains", lambda names: {}[SALT])
    with pytest.raises(UnavailableError, match="KeyError") as caught:
        pair.lookup(PLAIN)
    assert caught.value.reason == "internal" and SALT not in str(caught.value) + caplog.text
