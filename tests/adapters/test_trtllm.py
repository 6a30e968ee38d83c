"""The TensorRT-LLM adapter, on stand-ins for its request. TensorRT-LLM itself is not run."""

from types import SimpleNamespace

import pytest

from adapters.builders import hash_words, llm_request, trtllm_request, write_adapter
from keyengine import ConfigError, KeyEngine, KeyEngineError, LoRA, Media, Request, adapter_digest
from keyengine.adapters import sdk, trtllm
from support import make_engine

A, B = "ff" * 4 + "80" * 28, "0123456789abcdef" * 4
PAD = 99
GAPPED = [1, PAD, PAD, 2, 3, PAD, PAD, 4, PAD, PAD, PAD, 5]
TWO_ITEMS = {
    "multimodal_hashes": [hash_words(A), hash_words(B)],
    "multimodal_positions": [1, 8],
    "multimodal_lengths": [4, 3],
}
RUNS = {
    "multimodal_item_run_cu_offsets": [0, 2, 3],
    "multimodal_run_positions": [1, 5, 8],
    "multimodal_run_lengths": [2, 2, 3],
}


def test_a_request_gives_back_the_one_that_it_was_built_from():
    request = Request(GAPPED, [Media(A, 1, 6), Media(B, 8, 3)], LoRA("sql", "ab"), "acme")
    built, options = trtllm_request(request)
    assert built.multimodal_hashes[0][:2] == [-1, -0x7F7F7F80]
    assert trtllm.to_request(built, **options) == request
    assert trtllm.to_request(llm_request([1, 2])) == Request([1, 2])


def test_an_item_with_gaps_spans_them_however_they_are_told():
    expected = (Media(A, 1, 6), Media(B, 8, 3))
    assert trtllm.to_request(llm_request(GAPPED, **TWO_ITEMS, **RUNS)).mm == expected
    for lengths in ([4, 3], [6, 3]):
        built = llm_request(GAPPED, **TWO_ITEMS | {"multimodal_lengths": lengths})
        assert trtllm.to_request(built, placeholder_token_ids=[PAD]).mm == expected


def test_an_item_does_not_swallow_the_placeholders_of_one_without_a_hash():
    first_only = {name: value[:1] for name, value in TWO_ITEMS.items()}
    engine = make_engine(chunk_size=8, target="lmcache-mp", placeholder_token_ids=[PAD])
    requests = trtllm.CarrierRequests(engine)
    assert len(requests.wrap(llm_request(GAPPED, **TWO_ITEMS)).get_tokens(0)) == 8
    assert requests.wrap(llm_request(GAPPED, **first_only)).get_tokens(0) == []
    assert requests.bypasses == {"placeholder": 1}


def test_a_salt_id_is_a_salt_even_if_it_is_zero():
    fields = [{}, {"cache_salt_id": 0}, {"cache_salt_id": 1}, {"cache_salt": "1"}]
    assert len({trtllm.to_request(llm_request([1], **each)).cache_salt for each in fields}) == 4


def test_an_adapter_is_known_by_its_files_and_not_by_its_number(tmp_path):
    def adapter(task, name, weights):
        folder = write_adapter(tmp_path / name, weights)
        return trtllm.to_request(llm_request([1], lora_task_id=task, py_lora_path=folder)).lora

    assert adapter(0, "a", b"1") == adapter(2, "b", b"1") != adapter(0, "a", b"2")
    assert adapter(0, "a", b"1").digest == adapter_digest(tmp_path / "a")


def test_an_adapter_that_is_rewritten_bypasses_until_it_has_a_new_number(tmp_path):
    requests = trtllm.CarrierRequests(make_engine(chunk_size=8, target="lmcache-mp"))

    def tokens(task):
        built = llm_request(range(8), lora_task_id=task, py_lora_path=str(tmp_path))
        return requests.wrap(built).get_tokens(0)

    write_adapter(tmp_path, b"old")
    old = tokens(1)
    assert tokens(1) == old != []
    write_adapter(tmp_path, b"newer")
    assert (tokens(1), requests.bypasses) == ([], {"adapter_changed": 1})
    assert tokens(2) not in ([], old)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"lora_task_id": 0}, "adapter_unknown"),
        ({"lora_task_id": 0, "py_lora_path": "no-such-folder"}, "adapter_unreadable"),
        ({"lora_weights": object()}, "uncovered_identity"),
        ({"prompt_embedding_table": object()}, "uncovered_identity"),
        ({"position_ids": lambda: [0]}, "uncovered_identity"),
        ({"py_multimodal_data": {"image": {}}}, "media_unhashed"),
        ({"multimodal_embedding": object()}, "media_unhashed"),
        (TWO_ITEMS | {"multimodal_positions": [1]}, "media_positions"),
        (TWO_ITEMS | {"multimodal_hashes": None}, "media_positions"),
        (TWO_ITEMS | RUNS | {"multimodal_run_lengths": [2]}, "media_positions"),
        (TWO_ITEMS | RUNS | {"multimodal_item_run_cu_offsets": [0, 3, 3]}, "media_positions"),
        (TWO_ITEMS | {"multimodal_hashes": [[1], [2]]}, "invalid_request"),
    ],
)
def test_what_cannot_be_represented_is_refused(fields, reason):
    with pytest.raises(KeyEngineError) as refusal:
        trtllm.to_request(llm_request(GAPPED, **fields))
    assert refusal.value.reason == reason


def test_text_for_an_mrope_model_has_no_media():
    built = llm_request([1], py_multimodal_data={"mrope_config": {}}, position_ids=lambda: None)
    assert trtllm.to_request(built) == Request([1])


def engine_for(hf_config=(), settings=(("revision", "1"),), kv="auto", block=32, **changes):
    arguments = {"model": "org/vlm", "dtype": "auto"} | changes
    llm_args = SimpleNamespace(
        kv_cache_config=SimpleNamespace(dtype=kv, tokens_per_block=block),
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        **arguments,
    )
    return KeyEngine(
        trtllm.to_config(llm_args, {"torch_dtype": "bfloat16"} | dict(hf_config), dict(settings))
    )


def test_the_namespace_follows_whatever_changes_the_kv():
    eagle = engine_for(speculative_config=SimpleNamespace(decoding_type="Eagle3"))
    engines = [
        engine_for(),
        engine_for(dtype="float16"),
        engine_for(kv="fp8"),
        engine_for(kv="nvfp4"),
        engine_for(quant_config=SimpleNamespace(quant_algo="W4A16")),
        engine_for(revision="a" * 40, settings={}),
        engine_for({"rope_scaling": {"type": "yarn", "factor": 4}}),
        eagle,
    ]
    assert len({engine.namespace_id for engine in engines}) == len(engines)
    assert engine_for(dtype="bfloat16").namespace_id == engines[0].namespace_id
    assert eagle.config.lookahead == 1
    assert sdk.model_name(engine_for(block=64)) != sdk.model_name(engines[0])
    with pytest.raises(ConfigError, match="set 'revision'"):
        engine_for(settings={})
