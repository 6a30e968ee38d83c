"""Faults that other caches have had. Each "must differ" has its "must match" beside it."""

import numpy
import pytest

from keyengine import (
    CacheEngineKey,
    ConfigError,
    IdentityError,
    KeyFormatError,
    LimitError,
    LoRA,
    Media,
    PromptEmbeds,
    Request,
    RequestError,
)
from support import BASE, json_lines, make_engine, run_cli, shared_chunks, write_config, write_log

P = list(range(1024))
IMAGE = 151655
ENGINE = make_engine()


def shared(left, right, engine=ENGINE):
    """How many chunks P shares under two identities, once each is seen to match itself."""
    keys = [engine.keys(Request(**{"tokens": P} | side)) for side in (left, right, left)]
    assert keys[0] == keys[2] and len(keys[0]) > 0
    return shared_chunks(keys[0], keys[1])


def test_media_ids_equal_in_16_bits_differ_from_the_span_on():
    tokens = [1, IMAGE, IMAGE, IMAGE, IMAGE, 2]
    sides = [{"tokens": tokens, "mm": [Media(name, 1, 4)]} for name in ("0x1234", "0x11234")]
    assert shared(*sides, make_engine(chunk_size=1)) == 1
    assert shared(*sides, make_engine(chunk_size=2)) == 0


def test_one_id_on_spans_of_two_lengths_differs():
    assert shared({"mm": [Media("a", 300, 138)]}, {"mm": [Media("a", 300, 638)]}) == 1


def test_swapped_media_differ_and_their_order_in_the_list_does_not():
    a_then_b = [Media("A", 300, 50), Media("B", 600, 50)]
    assert shared({"mm": a_then_b}, {"mm": [Media("B", 300, 50), Media("A", 600, 50)]}) == 1
    assert shared({"mm": a_then_b}, {"mm": a_then_b[::-1]}) == 4


def test_a_prompt_continued_with_more_media_keeps_its_prefix():
    first = [Media("A", 10, 300)]
    assert shared({"mm": first}, {"tokens": P * 2, "mm": [*first, Media("C", 1024, 9)]}) == 4


def test_two_items_on_one_span_both_count():
    x, y, z = (Media(name, 300, 400) for name in "XYZ")
    assert shared({"mm": [x, z]}, {"mm": [y, z]}) == 1


@pytest.mark.parametrize("offset", [255, 256, 257])
def test_media_binds_at_the_first_chunk_that_it_touches(offset):
    assert shared({}, {"mm": [Media("a", offset, 1)]}) == offset // 256


@pytest.mark.parametrize("prefix", ["", "uuid:", "adapter:"])
def test_counter_ids_are_refused_even_when_salted(prefix):
    request = Request(P, mm=[Media(f"{prefix}renderer0-mm-1-image-0", 0, 4)], cache_salt="s")
    with pytest.raises(IdentityError, match="per-process counter"):
        ENGINE.keys(request)


def test_an_id_unique_to_a_request_is_accepted():
    assert shared({}, {"mm": [Media("chatcmpl-a2a48871c4aad192-image-0", 256, 4)]}) == 1


def test_a_client_s_uuid_needs_a_salt_or_trust():
    media = {"mm": [Media("uuid:1", 256, 4)]}
    with pytest.raises(IdentityError, match="trust_uuids"):
        ENGINE.keys(Request(P, **media))
    assert shared(media | {"cache_salt": "a"}, media | {"cache_salt": "b"}) == 0
    assert shared(media, {}, make_engine(producer={"mm_hash": {"trust_uuids": True}})) == 1


def test_a_media_id_without_a_position_is_refused():
    with pytest.raises(RequestError, match=r"mm\[0\].*Media\(identifier, offset, length\)"):
        Request(P, mm=["content:9f2c"])
    with pytest.raises(RequestError, match="media offset is None"):
        Media("content:9f2c", None, 4)


def test_embedding_prompts_differ_by_rows_mask_dtype_and_shape():
    rows = numpy.zeros((1024, 4), numpy.float32)
    changed = rows.copy()
    changed[600, 3] = 1
    mask = [position == 300 for position in range(1024)]
    base = {"prompt_embeds": rows}
    assert shared(base, {"prompt_embeds": numpy.asfortranarray(rows)}) == 4
    assert shared(base, {"prompt_embeds": changed}) == 2
    assert shared(base, {"prompt_embeds": PromptEmbeds.from_array(rows, mask)}) == 1
    assert shared(base, {"prompt_embeds": rows.view(numpy.int32)}) == 0
    assert shared(base, {"prompt_embeds": rows.reshape(512, 8)}) == 0
    assert shared(base, {}) == 0


def test_rows_under_tokens_are_not_identity():
    mask = [True] * 512 + [False] * 512
    ones, mixed = numpy.ones((1024, 2)), numpy.ones((1024, 2))
    mixed[:512] = 7
    left, right = ({"prompt_embeds": PromptEmbeds.from_array(rows, mask)} for rows in (ones, mixed))
    assert (shared(left, right), shared(left, {})) == (4, 2)


def test_adapters_differ_from_chunk_0_even_before_an_image():
    image = {"mm": [Media("i", 600, 9)]}
    a, b = image | {"lora": LoRA("a")}, image | {"lora": LoRA("b")}
    assert shared(a, b) == shared(a, image) == shared(b, image) == 0


def test_an_adapter_is_its_digest_not_its_name():
    assert shared({"lora": LoRA("sql", "old")}, {"lora": LoRA("sql", "new")}) == 0
    assert shared({"lora": LoRA("/mnt/a", "d")}, {"lora": LoRA("/mnt/b", "d")}) == 4
    assert shared({"lora": LoRA("d")}, {"lora": LoRA("other", "d")}) == 0


def test_require_digest_refuses_a_bare_name():
    engine = make_engine(producer={"lora": {"require_digest": True}})
    assert engine.keys(Request(P, lora=LoRA("a", "d"))) == ENGINE.keys(
        Request(P, lora=LoRA("a", "d"))
    )
    with pytest.raises(IdentityError, match="require_digest"):
        engine.keys(Request(P, lora="a"))


def test_an_activated_adapter_shares_the_chunks_before_its_start():
    assert shared({}, {"lora": LoRA("a", start=600)}) == 2
    assert shared({}, {"lora": LoRA("a", start=512)}) == 2
    assert shared({"lora": LoRA("a", start=601)}, {"lora": LoRA("a", start=600)}) == 2


def test_an_adapter_and_a_salt_of_one_name_differ():
    assert shared({"lora": "x"}, {"cache_salt": "x"}) == 0
    assert shared({"lora": "ab", "cache_salt": "c"}, {"lora": "a", "cache_salt": "bc"}) == 0


@pytest.mark.parametrize("target", ["native", "lmcache-inprocess", "lmcache-mp"])
def test_two_salts_differ_in_every_stored_name(target):
    engine = make_engine(target=target)
    a, b, again = (
        engine.stored_names(engine.keys(Request(P, cache_salt=salt)))
        for salt in ("tenant-a", "tenant-b", "tenant-a")
    )
    assert a == again and not set(a) & set(b) and "tenant-a" not in a[0]


def test_odd_salts():
    assert shared({"cache_salt": "/"}, {}) == 0
    assert "/" not in str(ENGINE.keys(Request(P, cache_salt="/"))[0])
    assert shared({"cache_salt": ""}, {}) == 4


def test_tags_are_one_thing_in_both_spellings():
    in_configs = {"request_configs": {"lmcache.tag.team": "a", "lmcache.skip_save": True}}
    assert shared({"tags": {"team": "a"}}, in_configs) == 4
    assert shared({"tags": {"team": "b"}}, in_configs) == 0
    assert shared({"tags": {"n": 1}}, {"tags": {"n": "1"}}) == 0


def test_a_huge_media_id_is_refused_briefly():
    with pytest.raises(LimitError, match="4 KiB") as refusal:
        Media("x" * (64 << 20), 0, 1)
    assert len(str(refusal.value)) < 200


def test_keys_match_across_processes_and_hash_seeds(tmp_path):
    identity = {"lora": "a", "cache_salt": "s", "tags": {"x": "1", "y": "2"}}
    log = write_log(tmp_path / "log", [{"tokens": P, **identity}])
    config = write_config(tmp_path / "config", BASE)
    for seed in ("1", "2"):
        done = run_cli("keys", log, "--config", config, "--json", env={"PYTHONHASHSEED": seed})
        texts = [row["key"] for row in json_lines(done.stdout)[0]["keys"]]
        assert texts == ENGINE.keys(Request(P, **identity)).texts()


@pytest.mark.parametrize(
    "change",
    [
        {"model": "org/other"},
        {"revision": "3f1a"},
        {"kv_dtype": "float16"},
        {"namespace": {"rope": {"factor": 4.0}}},
        {"namespace": {"weights": 2}},
        {"hash": "xxh3_128", "trusted_clients": True},
    ],
    ids=str,
)
def test_what_changes_kv_values_changes_every_digest(change):
    derived = ENGINE.derive(**change)
    assert shared_chunks(ENGINE.keys(Request(P)), derived.keys(Request(P))) == 0
    assert derived.keys(Request(P)) == make_engine(**change).keys(Request(P))
    assert derived.namespace_id != ENGINE.namespace_id


@pytest.mark.parametrize("change", [{"layout": {"order": "HND"}}, {"world_size": 2}], ids=str)
def test_what_changes_stored_bytes_changes_the_text_alone(change):
    ours, theirs = ENGINE.keys(Request(P)), make_engine(**change).keys(Request(P))
    assert ours.digests == theirs.digests and not set(ours.texts()) & set(theirs.texts())


@pytest.mark.parametrize(
    "change",
    [{"kv_dtype": "torch.bfloat16"}, {"kv_dtype": "BF16"}, {"producers": []}, {"phase": "dual"}],
    ids=str,
)
def test_what_changes_nothing_changes_no_key(change):
    assert make_engine(**change).keys(Request(P)) == ENGINE.keys(Request(P))


def test_lookahead_covers_the_next_token_and_waits_for_it():
    engine = make_engine(chunk_size=3, lookahead=1)
    assert shared({"tokens": [0, 1, 2, 3]}, {"tokens": [0, 1, 2, 9]}, engine) == 0
    assert shared({"tokens": [0, 1, 2, 3]}, {"tokens": [0, 1, 2, 3, 9]}, engine) == 1
    assert shared({"mm": [Media("a", 6, 1)]}, {}, engine) == 1
    assert len(engine.keys(Request([0, 1, 2]))) == 0


def test_a_segment_has_one_key_wherever_it_stands():
    engine = make_engine(separator=[9, 9])

    def keys(tokens, offset, **identity):
        return engine.keys(Request(tokens, mm=[Media("i", offset, 2)], **identity))

    first, second = keys([1, 2, 3, 9, 9, 4], 1, lora="a"), keys([4, 9, 9, 1, 2, 3], 4, lora="a")
    assert list(first) == list(second)[::-1] and first.spans == [(0, 3), (5, 6)]
    assert not set(first) & set(keys([1, 2, 3, 9, 9, 4], 1, lora="b"))
    assert set(first) & set(keys([1, 2, 3, 9, 9, 4], 0, lora="a")) == {first[1]}


def test_an_unknown_field_is_refused_by_name():
    with pytest.raises(RequestError, match="'cache_slat'.*did you mean 'cache_salt'"):
        Request(P, cache_slat="a")
    with pytest.raises(ConfigError, match="'revison'.*did you mean 'revision'"):
        make_engine(revison="a")


def test_a_key_of_an_unknown_schema_is_refused():
    text = str(ENGINE.keys(Request(P))[0])
    with pytest.raises(KeyFormatError, match="unknown schema 3"):
        CacheEngineKey.parse(text.replace("ke2", "ke3"))
