"""The TensorRT-LLM adapter, on stand-ins for its request. TensorRT-LLM itself is not run."""

import pytest
import torch

from adapters.builders import hash_words, llm_request, trtllm_request, write_adapter
from keyengine import KeyEngineError, LoRA, Media, Request, adapter_digest
from keyengine.adapters import trtllm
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


def mrope(**entries):
    return {"py_multimodal_data": {"mrope_config": entries}}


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


def test_a_lora_that_changed_is_never_trusted_again(tmp_path):
    """The engine may hold either version, and KV of both, whatever the files hold later."""
    requests = trtllm.CarrierRequests(make_engine(chunk_size=8, target="lmcache-mp"))

    def tokens(task, folder):
        built = llm_request(range(8), lora_task_id=task, py_lora_path=str(tmp_path / folder))
        return requests.wrap(built).get_tokens(0)

    for folder in ("lora", "copy"):
        write_adapter(tmp_path / folder, b"old")
    old = tokens(1, "lora")
    assert tokens(1, "copy") == old != []
    write_adapter(tmp_path / "lora", b"newer")
    assert [tokens(1, "lora") for _ in range(3)] == [[]] * 3
    write_adapter(tmp_path / "lora", b"old")
    assert [tokens(1, folder) for folder in ("lora", "copy")] == [[]] * 2
    assert requests.bypasses == {"adapter_changed": 5}
    assert tokens(2, "lora") == old


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"lora_task_id": 0}, "adapter_unknown"),
        ({"lora_task_id": 0, "py_lora_path": "no-such-folder"}, "adapter_unreadable"),
        ({"lora_weights": object()}, "uncovered_identity"),
        ({"prompt_embedding_table": object()}, "uncovered_identity"),
        ({"position_ids": lambda: [0]}, "uncovered_identity"),
        ({"py_position_ids": [0]}, "uncovered_identity"),
        ({"encoder_output_len": 4}, "uncovered_identity"),
        (mrope(mrope_position_deltas=torch.tensor([[3]])), "uncovered_identity"),
        (mrope(mrope_rotary_cos_sin=torch.zeros(2)), "uncovered_identity"),
        ({"mrope_position_deltas": -2}, "refused_field"),
        ({"mrope_rotary_cos_sin": torch.zeros(2)}, "refused_field"),
        ({"py_is_draft": True}, "refused_field"),
        ({"is_generation_only_request": lambda: True}, "refused_field"),
        ({"py_steering_vector": torch.zeros(2)}, "unlisted_field"),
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


def test_positions_that_follow_from_the_prompt_are_sound():
    text = llm_request([1], **mrope(mrope_position_deltas=torch.tensor([[0]])))
    assert trtllm.to_request(text) == Request([1])
    pictured = llm_request(GAPPED, **TWO_ITEMS, **mrope(mrope_position_deltas=torch.tensor([[-3]])))
    assert len(trtllm.to_request(pictured).mm) == 2


def test_sampling_progress_and_fields_that_are_not_set_leave_the_request_as_it_is():
    fields = {"sampling_config": object(), "py_end_id": 2, "py_decoding_iter": 7, "_private": 1}
    fields |= {"py_is_draft": False, "is_generation_only_request": lambda: False}
    fields |= {"py_new_count": 0, "py_new_list": [], "py_new_handle": None}
    assert trtllm.to_request(llm_request([1], **fields)) == Request([1])


class BoundRequest:
    """As in the bindings, the fields are properties of the class."""

    def __init__(self, shift=None):
        self._shift = shift

    def get_tokens(self, beam):
        return list(range(8))

    def pause(self, max_input_len):
        raise AssertionError("a method that changes the request was called")

    def try_get_encoder_output_len(self):
        return None

    @property
    def encoder_output_len(self):
        raise RuntimeError("the request has no encoder")

    @property
    def position_shift(self):
        return self._shift


def test_an_unlisted_property_bypasses_unless_it_is_waived():
    def tokens(request, **settings):
        engine = make_engine(chunk_size=8, target="lmcache-mp", **settings)
        requests = trtllm.CarrierRequests(engine)
        return requests.wrap(request).get_tokens(0), requests.bypasses

    plain, bypasses = tokens(BoundRequest())
    assert (len(plain), bypasses) == (8, {})
    assert tokens(BoundRequest(3)) == ([], {"unlisted_field": 1})
    assert tokens(BoundRequest(3), waive=["position_shift"]) == (plain, {})
    assert trtllm.to_request(BoundRequest(3), waive=["position_shift"]) == Request(range(8))
    draft = llm_request(range(8), py_is_draft=True)
    assert tokens(draft, waive=["py_is_draft"]) == ([], {"refused_field": 1})
