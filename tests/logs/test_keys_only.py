"""A keys-only record gives the keys that its request has, and does not give the request."""

import base64
import json

import numpy
import pytest

from keyengine import ConfigError, LogError, LoRA, Media, Request
from keyengine.logs.keyed import hidden_suffix
from keyengine.logs.keying import RecordKeyer
from logs.kit import ENGINE, lines, read, served
from support import make_engine

TOKENS = list(range(777_000, 777_020))
MP = make_engine(chunk_size=8, legacy={"path": "mp"})
ENGINES = [ENGINE, MP, ENGINE.derive(partial_chunks=True), ENGINE.derive(lookahead=1)]
REQUESTS = [
    Request(TOKENS),
    Request(TOKENS[:3]),
    Request(TOKENS, lora=LoRA("secret-lora", "ab12"), cache_salt="secret-salt"),
    Request(TOKENS, [Media("secret-image", 9, 4)], tags={"secret-team": "secret/a"}),
]


def line_of(request, engine=ENGINE):
    return served(1, request, engine).line({}, keys_only=True)


def keyed_of(request, engine=ENGINE):
    [entry] = read(line_of(request, engine))
    assert not entry.is_unreadable and entry.namespace == engine.namespace_id
    return entry.keyed


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("request_", REQUESTS)
def test_it_gives_the_request_s_keys_under_each_schema(engine, request_):
    keyed = keyed_of(request_, engine)
    assert keyed.keys(engine) == engine.keys(request_)
    assert keyed.keys(engine, 15) == engine.keys(request_).prefix(1)
    assert keyed.lost == engine.lost_by_legacy_key(request_)
    for substitution, chain in [
        ("1", engine.legacy_keys(request_, 1)),
        ("0", engine.legacy_keys(request_, 0)),
        ("none", engine.legacy_keys(request_.replace(mm=()))),
    ]:
        found = keyed.legacy_keys(engine, substitution)
        assert (found.hashes, found.spans) == (chain.hashes, chain.spans)
        assert found.scope.suffix == hidden_suffix(chain.scope.suffix)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("request_", REQUESTS)
def test_it_holds_no_token_salt_tag_or_name(engine, request_):
    line = line_of(request_, engine)
    assert b"secret" not in line and b"7770" not in line
    for offset in range(3):
        encoded = base64.b64encode(request_.packed_tokens[offset : offset + 9])
        assert encoded not in line


def test_a_tail_without_a_key_leaves_no_trace_to_guess_it_by():
    assert line_of(Request([*TOKENS[:16], 1, 2])) == line_of(Request([*TOKENS[:16], 3, 4]))
    assert line_of(Request(TOKENS[:16])) != line_of(Request([*TOKENS[:15], 3]))


def test_a_refused_request_keeps_its_legacy_keys_and_its_sound_prefix():
    request = Request(TOKENS, [Media("uuid:cat", 9, 4)])
    keyed = keyed_of(request)
    assert (keyed.refusal, keyed.lost_media["1"]) == ("untrusted_uuid", (9, "media_uuid"))
    assert keyed.keys(ENGINE) == ENGINE.keys(Request(TOKENS[:8]))
    assert keyed.legacy_keys(ENGINE).hashes == ENGINE.legacy_keys(request).hashes


def test_embeddings_and_a_salt_that_lmcache_rejects():
    embedded = keyed_of(Request([0] * 8, prompt_embeds=numpy.ones((8, 1))))
    assert (embedded.refusal, embedded.digests) == ("prompt_embeds", [])
    assert len(embedded.legacy_keys(ENGINE)) == 1
    assert keyed_of(Request(TOKENS, cache_salt="a/b"), MP).legacy_keys(MP) is None


def test_the_suffix_is_also_given_as_stores_flatten_it():
    flattened = keyed_of(Request(TOKENS, tags={"a": "b/c"})).legacy.flattened
    assert flattened == {mark: hidden_suffix(f"@a%b{mark}c") for mark in ("-", "_", "-SEP-")}


@pytest.mark.parametrize(
    "other", [MP, ENGINE.derive(chunk_size=4), ENGINE.derive(legacy={"vllm": True})]
)
def test_legacy_keys_of_another_profile_are_refused(other):
    with pytest.raises(LogError, match="another chunk size or .legacy. profile"):
        keyed_of(REQUESTS[0]).legacy_keys(other)


def test_a_node_whose_legacy_keys_are_random_still_logs_for_an_audit():
    native = make_engine(chunk_size=8)
    keyed = keyed_of(REQUESTS[0], native)
    assert keyed.footprint is not None
    with pytest.raises(LogError, match="profile"):
        keyed.legacy_keys(native)


def test_segments_cannot_be_logged_as_keys():
    with pytest.raises(ConfigError, match="separator"):
        RecordKeyer(make_engine(separator=[9]))


@pytest.mark.parametrize(
    "damage",
    [
        {"length": 8},
        {"digests": ["AAAA"]},
        {"footprint": None},
        {"tenant": "../x"},
        {"legacy": {"profile": "p", "hashes": {"1": ["xyz"]}}},
        {"legacy": {"profile": "p", "hashes": {}}},
        {"salt": "a"},
    ],
    ids=str,
)
def test_a_damaged_record_is_unreadable(damage):
    record = json.loads(line_of(REQUESTS[0]))
    record["keyed"] |= damage
    [entry] = read(lines(record))
    assert entry.is_unreadable and "keyed is not valid" in str(entry.error)
