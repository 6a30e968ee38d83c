"""Whatever two configs differ in, a client gets its own engine's answer or a typed error."""

import itertools

import pytest

from keyengine import Config, IdentityError, KeyEngine, KeyEngineError, Media, Request
from keyengine.config import DEFAULT_PRODUCERS, LegacyConfig
from keyengine.stores import Hit, lookup
from keyengine.wire import MismatchError
from wire.kit import EVERYTHING, PROMPT, SMALL, Joined, Steering, fill

PLAIN = Request([*PROMPT, 7, 8])
ENGINE = KeyEngine(SMALL | {"legacy": {"pythonhashseed": 0}})
CLEAN = {"clean_for": ENGINE.namespace_id}
DUAL = ENGINE.derive(phase="dual", legacy=CLEAN)
LORA_BY_PATH = "keyengine.producers.lora:LoRAProducer"

# Each setting that must agree: a change to it, and what the error then says.
MUST_AGREE = {
    "model": ({"model": "other"}, "model is 'other' on the client and 'org/vlm' on the server"),
    "kv_dtype": ({"kv_dtype": "float16"}, "kv_dtype is 'float16'"),
    "revision": ({"revision": "b"}, "revision is 'b' on the client and unset"),
    "chunk_size": ({"chunk_size": 8}, "chunk_size is 8 on the client and 4"),
    "lookahead": ({"lookahead": 1}, "lookahead is 1"),
    "separator": ({"separator": [7005]}, r"separator is \[7005\]"),
    "hash": ({"hash": "xxh3_128", "trusted_clients": True}, "hash is 'xxh3_128'"),
    "namespace": ({"namespace": {"weights": 2}}, r"\[namespace\] is"),
    "layout": ({"layout": {"order": "hnd"}}, "layout is"),
    "world_size": ({"world_size": 2}, "world_size is 2 on the client and 1 on the server"),
    "layers": ({"layers": 2}, "layers is 2"),
    "kv_groups": ({"kv_groups": 2}, "kv_groups is 2"),
    "kv_group_keeps": ({"kv_group_keeps": ["state"]}, r"kv_group_keeps is \['state'\]"),
    "target": ({"target": "lmcache-inprocess"}, "target is 'lmcache-inprocess'"),
    "partial_chunks": ({"partial_chunks": True}, "partial_chunks is True"),
    "placeholder_token_ids": ({"placeholder_token_ids": [7]}, r"placeholder_token_ids is \[7\]"),
    "producers": (
        {"producers": [*DEFAULT_PRODUCERS, "wire.kit:Steering"]},
        "the server lacks the producer 'steering'",
    ),
    "phase": ({"phase": "legacy"}, r"the client reads schemas \[1\] and the server \[2\]"),
    "legacy": ({"phase": "dual", "legacy": CLEAN}, r"reads schemas \[2, 1\]"),
}
# Settings that can differ and leave every answer to a plain request as it is.
MAY_DIFFER = {
    "trusted_clients": {"trusted_clients": True},
    "write_legacy": {"phase": "dual", "write_legacy": True},
    "mla": {"mla": True, "world_size": 8},
    "worker_id": {"mla": True, "world_size": 8, "worker_id": 5},
    "producer": {"producer": {"lora": {"require_digest": True}}},
    "waive": {"waive": ["a_new_flag"]},
    "portable": {"portable": True},
}
LEGACY_CHANGES = {
    "path": "mp",
    "schema": 0,
    "algorithm": "sha256_cbor",
    "vllm": False,
    "pythonhashseed": 1,
    "model": "/mnt/vlm",
    "dtype": "float16",
    "clean_for": "0" * 16,
}


def test_every_setting_has_been_thought_about():
    assert MUST_AGREE.keys() | MAY_DIFFER.keys() == set(Config.__struct_fields__)
    # layer_order describes the bytes of an entry, which a lookup never reads.
    assert LEGACY_CHANGES.keys() | {"layer_order"} == set(LegacyConfig.__struct_fields__)


@pytest.mark.parametrize("setting", MUST_AGREE)
def test_a_difference_is_named_in_hello_and_in_every_lookup(store, setting):
    change, said = MUST_AGREE[setting]
    client = ENGINE.derive(**change)
    pair = Joined(client, ENGINE, store)
    for ask in (pair.hello, lambda: pair.lookup(PLAIN), lambda: pair.lookup_batch([PLAIN])):
        with pytest.raises(MismatchError, match=said):
            ask()
    assert Joined(client, client, store).hello().phase == client.config.phase


@pytest.mark.parametrize("setting", MAY_DIFFER)
def test_a_harmless_difference_costs_no_hit(store, setting):
    fill(ENGINE, store, ENGINE.keys(PLAIN))
    pair = Joined(ENGINE.derive(**MAY_DIFFER[setting]), ENGINE, store)
    assert pair.hello().phase == "native" and pair.lookup(PLAIN).tokens == 16


@pytest.mark.parametrize("setting", LEGACY_CHANGES)
def test_a_legacy_profile_must_agree_only_where_it_is_read(store, setting):
    server = DUAL.derive(legacy={"algorithm": "sha256"})
    other = server.derive(legacy={setting: LEGACY_CHANGES[setting]})
    with pytest.raises(MismatchError, match=f"legacy.{setting}"):
        Joined(server, other, store).lookup(PLAIN)
    assert Joined(server.derive(phase="native"), other, store).lookup(PLAIN) == Hit()


def test_an_mp_servers_hash_must_agree_since_it_spells_the_names(store):
    blake3 = ENGINE.derive(chunk_size=8, target="lmcache-mp")
    sha256 = blake3.derive(legacy={"path": "mp", "algorithm": "sha256"})
    with pytest.raises(MismatchError, match="mp_hash is 'blake3'"):
        Joined(blake3, sha256, store).lookup(blake3.keys(PLAIN))


def test_a_dual_server_answers_each_client_in_the_clients_phase(store):
    fill(DUAL, store, DUAL.keys(PLAIN), 2)
    fill(DUAL, store, DUAL.legacy_keys(PLAIN), 3)
    answers = {
        phase: Joined(DUAL.derive(phase=phase), DUAL, store).lookup(PLAIN)
        for phase in ("legacy", "dual", "native")
    }
    assert answers == {"legacy": Hit(12, 3, 1), "dual": Hit(12, 3, 1), "native": Hit(8, 2, 2)}
    assert Joined(DUAL, DUAL, store).lookup(PLAIN.replace(cache_salt="acme")) == Hit()


@pytest.mark.parametrize(
    ("server", "said"),
    [
        ({"producers": ["mm_hash"]}, "the server lacks the producer 'lora'"),
        ({"producer": {"lora": {"require_digest": True}}}, "require_digest is False on the client"),
        (
            {"producers": [LORA_BY_PATH], "producer": {LORA_BY_PATH: {"require_digest": True}}},
            "require_digest is False on the client",
        ),
    ],
)
def test_a_built_in_producer_that_differs_refuses_only_its_own_requests(store, server, said):
    fill(ENGINE, store, ENGINE.keys(PLAIN))
    pair = Joined(ENGINE, ENGINE.derive(**server), store)
    assert pair.lookup(PLAIN).tokens == 16
    for ask in (pair.lookup, pair.keys):
        with pytest.raises(IdentityError, match=said):
            ask(PLAIN.replace(lora="sql"))


def test_the_order_of_producers_and_a_stated_default_are_no_difference(store):
    fill(ENGINE, store, ENGINE.keys(EVERYTHING))
    options = {"lora": {"require_digest": False}}
    client = ENGINE.derive(producers=DEFAULT_PRODUCERS[::-1], producer=options)
    assert Joined(client, ENGINE, store).lookup(EVERYTHING).tokens == 16


def test_two_plugins_of_one_name_must_compute_the_same_keys(store):
    listed = ENGINE.derive(producers=["wire.kit:Steering"], producer={"steering": {"scale": 2}})
    same, other = (KeyEngine(SMALL | {"producers": []}, plugins=[Steering(n)]) for n in (2, 3))
    request = PLAIN.replace(extra={"steering": "calm"})
    fill(listed, store, listed.keys(request))
    assert Joined(same, listed, store).lookup(request).tokens == 16
    pair = Joined(other, listed, store)
    for ask in (pair.lookup, pair.keys):
        with pytest.raises(IdentityError, match="compute different keys"):
            ask(request)


@pytest.mark.parametrize("setting", ["revision", "layout", "world_size", "hash"])
def test_keys_from_another_engine_are_refused(store, setting):
    foreign = ENGINE.derive(**MUST_AGREE[setting][0]).keys(PLAIN)
    with pytest.raises(MismatchError):
        Joined(ENGINE, ENGINE, store).lookup(foreign)


def test_a_lookup_by_keys_needs_no_producer_on_the_server(store):
    client = KeyEngine(SMALL, plugins=[Steering()])
    keys = client.keys(PLAIN.replace(extra={"steering": "calm"}))
    fill(client, store, keys)
    assert Joined(client, ENGINE, store).lookup(keys).tokens == 16
    with pytest.raises(MismatchError, match="phase 'legacy'"):
        Joined(client, ENGINE.derive(phase="legacy"), store).lookup(keys)


def test_no_pair_of_configs_gives_an_answer_that_the_client_would_not_get_itself(store):
    changes = [change for change, _ in MUST_AGREE.values()] + list(MAY_DIFFER.values())
    changes += [{}, {"producers": []}, {"producer": {"mm_hash": {"trust_uuids": True}}}]
    engines = [ENGINE.derive(**change) for change in changes]
    engines += [DUAL.derive(legacy={"pythonhashseed": 1}), DUAL.derive(legacy={"schema": 0})]
    requests = [PLAIN, EVERYTHING, PLAIN.replace(lora="sql")]
    requests += [PLAIN.replace(mm=[Media(name, 4, 2)]) for name in ("uuid:1", "content:1")]

    def attempt(ask):
        try:
            return ask()
        except KeyEngineError:
            return None

    for number, (engine, request) in enumerate(itertools.product(engines, requests)):
        for chain in attempt(lambda e=engine, r=request: e.plan(r).writes) or ():
            fill(engine, store, chain, 1 + number % 3 + (chain.schema != 2))
    hits = refusals = 0
    for client, server in itertools.product(engines, repeat=2):
        pair = Joined(client, server, store)
        for request in requests:
            own = attempt(lambda c=client, r=request: lookup(c, store, c.plan(r).reads))
            answer = attempt(lambda p=pair, r=request: p.lookup(r))
            assert answer == own or (answer is None and client is not server)
            hits, refusals = hits + bool(answer and answer.tokens), refusals + (answer is None)
    assert hits > 200 and refusals > 200
