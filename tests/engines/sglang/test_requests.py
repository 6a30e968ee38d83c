"""`to_request` on SGLang's real `Req` and media items."""

import hashlib
from array import array

import msgspec
import pytest
import torch
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.mm_utils import pad_mm_token_pairs
from sglang.srt.managers.req_types import Modality, MultimodalInputFormat
from sglang.srt.sampling.sampling_params import SamplingParams

from engines.sglang.builders import IMAGE, VIDEO, engine_request, item, make_req
from keyengine import KeyEngineError, LoRA, Media, Request
from keyengine.adapters.sglang import to_request
from support import make_engine, shared_chunks

A, B = (hashlib.sha256(name).digest() for name in (b"a", b"b"))
PROMPT = [*range(1, 11), *[IMAGE] * 9, *range(20, 33)]
ENGINE = make_engine(chunk_size=4, placeholder_token_ids=[IMAGE, VIDEO])


def keys(req):
    return ENGINE.keys(to_request(req))


@pytest.mark.parametrize("lora", [None, LoRA("sql"), LoRA("sql", "ab12")])
def test_a_req_gives_back_the_request_that_it_was_built_from(lora):
    request = Request(PROMPT, [Media(A.hex(), 10, 9)], lora, "acme", tags={"sglang.extra_key": "k"})
    req, options = engine_request(request)
    assert max(req.origin_input_ids) > 2**32
    assert to_request(req, **options) == request


def test_pad_values_become_placeholders_without_the_earlier_ids_too():
    video = item(B, (32, 35), modality=Modality.VIDEO)
    req = make_req([*PROMPT, *[VIDEO] * 4], item(A, (10, 18)), video)
    req.origin_input_ids_unpadded = array("q", [1, IMAGE, 2])
    assert list(to_request(req).tokens) == [*PROMPT, *[VIDEO] * 4]
    req.multimodal_inputs.video_token_id = None
    with pytest.raises(KeyEngineError, match="placeholder is unknown"):
        to_request(req)


def test_an_image_between_two_marks_is_keyed_like_any_other():
    """Gemma 3, InternVL and MiniCPM pad in this way."""
    tokens = [1, 7, *[IMAGE] * 8, 8, 2]
    usual, marked = (make_req(tokens, item(bytes(32), (2, 9))) for _ in range(2))
    marked.origin_input_ids = pad_mm_token_pairs(
        array("q", tokens), marked.multimodal_inputs, data_token_pairs=[(7, 8)]
    )
    assert to_request(marked) == to_request(usual)


def test_pixels_decide_the_keys_from_the_images_first_chunk():
    red, same, turned = (torch.ones(shape) for shape in [(30, 100), (30, 100), (100, 30)])
    first, second, third = (keys(make_req(PROMPT, item(p, (10, 18)))) for p in (red, same, turned))
    assert (shared_chunks(first, second), shared_chunks(first, third)) == (8, 2)


def test_an_item_with_gaps_has_one_span_and_a_cut_one_keeps_its_length():
    tokens = [1, IMAGE, IMAGE, 2, IMAGE, IMAGE, 3, 4]
    for kept in (8, 5):
        request = to_request(make_req(tokens[:kept], item(A, (1, 2), (4, 5))))
        assert request == Request(tokens[:kept], [Media(A.hex(), 1, 5)])


def test_the_output_counts_as_tokens():
    req = make_req(range(6))
    req.output_ids.extend([6, 7])
    assert to_request(req) == Request(range(8))


def test_lora_id_extra_key_and_salt_stay_apart():
    fields = [
        {"extra_key": "ab", "lora_id": "c"},
        {"extra_key": "a", "lora_id": "bc"},
        {"extra_key": "abc"},
        {"lora_id": "abc"},
        {"cache_salt": "abc"},
        {},
    ]
    reqs = [make_req(range(8), **each) for each in fields]
    assert {req.extra_key for req in reqs[:4]} == {"abc"}
    assert len({keys(req)[0].digest for req in reqs}) == len(reqs)
    assert keys(make_req(range(8), extra_key="", cache_salt="")) == keys(reqs[-1])


def test_the_callers_salt_is_used_where_media_replace_it():
    req = make_req(PROMPT, item(A, (10, 18)), cache_salt="acme", session_id="s")
    assert req.cache_salt != "acme" == to_request(req).cache_salt


def test_embeddings_are_keyed_by_their_rows():
    rows = torch.rand(8, 4)
    req = make_req([1] * 8, input_embeds=rows.tolist())
    assert to_request(req) == Request([0] * 8, prompt_embeds=rows)
    plain, first, same, other = (
        keys(make_req(range(12), positional_embed_overrides=row and PositionalEmbeds(row, [5])))
        for row in (None, [rows[0]], [rows[0].clone()], [rows[1]])
    )
    assert [shared_chunks(first, each) for each in (plain, same, other)] == [1, 3, 1]


def _with(change):
    req = make_req(PROMPT, item(A, (10, 18)))
    change(req.multimodal_inputs)
    return req


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: {"input_ids": [1]}, "invalid_request"),
        (lambda: make_req([1, 2**40]), "media_positions"),
        (lambda: make_req([1, 2], token_type_ids=[0, 1]), "uncovered_identity"),
        (lambda: make_req([1, 2], bidir_prefix_len=2), "uncovered_identity"),
        (lambda: make_req([1, 2], input_embeds=[[1.0], [1.0, 2.0]]), "invalid_request"),
        (lambda: make_req([1, 2], lora_id="gone"), "adapter_unknown"),
        (lambda: _with(lambda mm: setattr(mm.mm_items[0], "offsets", None)), "media_positions"),
        (lambda: _with(lambda mm: mm.mm_items[0].set("offsets", [(12, 18)])), "media_positions"),
        (lambda: _with(lambda mm: mm.mm_items[0].set("offsets", [10])), "media_positions"),
        (
            lambda: _with(lambda mm: setattr(mm, "has_causal_image_positions", False)),
            "media_not_causal",
        ),
    ],
)
def test_what_cannot_be_represented_is_refused(build, reason):
    with pytest.raises(KeyEngineError) as refusal:
        to_request(build(), adapters={})
    assert refusal.value.reason == reason


def _setting(path, value):
    req = make_req(PROMPT, item(A, (10, 18)))
    record, _, name = path.rpartition(".")
    setattr(getattr(req, record) if record else req, name, value)
    return req


@pytest.mark.parametrize("path", ["position_shift", "multimodal_inputs.position_shift"])
def test_a_field_that_the_census_lacks_is_refused_if_it_is_set_and_not_waived(path):
    usual = to_request(make_req(PROMPT, item(A, (10, 18))))
    for value in (3, 0, torch.ones(2)):
        with pytest.raises(KeyEngineError, match=path) as refusal:
            to_request(_setting(path, value))
        assert refusal.value.reason == "unlisted_field"
    assert to_request(_setting(path, 3), waive=[path]) == usual
    assert [to_request(_setting(path, unset)) for unset in (None, False, [])] == [usual] * 3


def test_a_sampling_parameter_that_the_census_lacks_is_refused():
    later = msgspec.defstruct("Later", [("steering", object, None)], bases=(SamplingParams,))
    req = make_req(range(8))
    req.sampling_params = later(temperature=0.5, sampling_seed=7)
    assert to_request(req) == Request(range(8))
    req.sampling_params = later(steering=[1.0])
    with pytest.raises(KeyEngineError, match="sampling_params.steering"):
        to_request(req)


def test_a_refused_field_cannot_be_waived():
    with pytest.raises(KeyEngineError, match="uocr_doc") as refusal:
        to_request(_setting("uocr_doc", object()), waive=["uocr_doc"])
    assert refusal.value.reason == "refused_field"


@pytest.mark.parametrize(
    ("field", "value"),
    [("format", MultimodalInputFormat.PROCESSOR_OUTPUT), ("mrope_positions", torch.ones(3, 32))],
)
def test_positions_that_may_be_the_callers_are_refused(field, value):
    req = _setting("multimodal_inputs.mrope_positions", torch.ones(3, 32))
    assert len(to_request(req).mm) == 1
    req.multimodal_inputs.mm_items[0].set(field, value)
    with pytest.raises(KeyEngineError, match="its own mrope_positions"):
        to_request(req)
