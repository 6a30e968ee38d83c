"""A request that sets what no key holds bypasses the cache. Ordinary ones keep their keys."""

import dataclasses
from types import SimpleNamespace

import msgspec
import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request as VLLMRequest

from engines.vllm.builders import (
    IMAGE_TOKEN,
    LLM,
    VLM,
    build_request,
    content_id,
    lora_request,
    to_feature,
    write_adapter,
)
from engines.vllm.configs import built_once, changed
from keyengine import IdentityError, Media, Request
from keyengine.adapters.vllm import VLLMAdapter, to_request

TOKENS = list(range(100, 164))
IMAGE = Media(content_id("cat"), 8, 4)
PICTURED = [*TOKENS[:8], *[IMAGE_TOKEN] * 4, *TOKENS[12:]]
SHIFTED = {"kv_transfer_params": {"mrope_position_delta": 500}}
FROM_NIXL = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[1, 2]],
    "remote_engine_id": "prefill",
    "remote_request_id": "r",
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "tp_size": 1,
}

init_none_hash(sha256)  # once, since before 0.32 each call draws a new seed


def adapter_for(config=None, **settings):
    options = {"kv_transfer_config.kv_connector_extra_config": {"keyengine.config": settings}}
    return VLLMAdapter(changed(config or built_once(VLM), **options), chunk_size=16)


def request(tokens=TOKENS, *, media=(), sampling=None, pooling=None, **extra_args):
    if pooling is None and sampling is None:
        sampling = SamplingParams(extra_args=extra_args or None)
    return VLLMRequest(
        request_id="r",
        prompt_token_ids=list(tokens),
        sampling_params=sampling,
        pooling_params=pooling,
        mm_features=[to_feature(item) for item in media],
        block_hasher=get_request_block_hasher(16, sha256),
    )


def outcome(built, adapter=None):
    """The keys that the request reads and writes, or else the reason why it bypasses."""
    adapter = adapter or adapter_for()
    plan = adapter.track(built).start()
    assert plan.reads == plan.writes
    return plan.reads or next(iter(adapter.bypasses))


@pytest.mark.parametrize(
    "extra_args",
    [
        {"kv_transfer_params": FROM_NIXL},
        {"kv_transfer_params": FROM_NIXL | {"mrope_position_delta": 0}},
        {"kv_transfer_params": {"do_remote_decode": True, "remote_host": None, "unknown": None}},
        {"kv_transfer_params": {"lmcache.ttl": 60, "max_offload_tokens": 16}},
        {"ec_transfer_params": {"ec_items": []}},
        {"session_id": "s", "kv_cache_report_mode": "full"},
    ],
    ids=lambda extra_args: str(extra_args)[-40:],
)
def test_parameters_that_change_no_kv_keep_the_keys(extra_args):
    assert outcome(request(**extra_args)) == outcome(request())


def test_what_the_openai_server_makes_of_a_request_keeps_the_keys():
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    body = CompletionRequest(
        model="m",
        prompt="x",
        temperature=0.5,
        top_p=0.9,
        seed=3,
        stop=["a"],
        logprobs=2,
        logit_bias={"5": 1.0},
        presence_penalty=0.5,
        stream=True,
        kv_transfer_params=FROM_NIXL,
    )
    assert outcome(request(sampling=body.to_sampling_params(8, {}))) == outcome(request())


@pytest.mark.parametrize(
    ("extra_args", "reason"),
    [
        ({"kv_transfer_params": {"mrope_position_delta": 500}}, "refused_field"),
        ({"kv_transfer_params": {"mrope_position_delta": -3.0}}, "refused_field"),
        ({"prefix_lm_len": 8}, "refused_field"),
        ({"diffusion_seed_canvas": [1]}, "refused_field"),
    ],
    ids=str,
)
def test_a_refused_field_bypasses_and_cannot_be_waived(extra_args, reason):
    waive = ["mrope_position_delta", *(f"extra_args.{name}" for name in extra_args)]
    assert outcome(request(**extra_args), adapter_for(waive=waive)) == reason
    with pytest.raises(IdentityError):
        to_request(request(**extra_args), waive=waive)


def test_a_request_with_its_media_ignores_the_delta_as_vllm_does():
    params = {
        "kv_transfer_params": {"mrope_position_delta": -3},
        "ec_transfer_params": {IMAGE.identifier: {"peer_host": "127.0.0.1"}},
    }
    plain = outcome(request(PICTURED, media=[IMAGE]))
    assert outcome(request(PICTURED, media=[IMAGE], **params)) == plain != "refused_field"


class NextSamplingParams(SamplingParams):
    """What a later release may bring."""

    steering: list[float] = msgspec.field(default_factory=list)


@dataclasses.dataclass
class NextFeature(MultiModalFeatureSpec):
    scale: float = 1.0


def with_attribute(value):
    built = request()
    built.steering = value
    return built


def with_scaled_image(scale):
    built = request(PICTURED, media=[IMAGE])
    [old] = built.mm_features
    built.mm_features = [
        NextFeature(None, "image", old.identifier, old.mm_position, old.mm_hash, scale=scale)
    ]
    return built


UNLISTED = {
    "steering": (with_attribute, None, [0.5]),
    "sampling_params.steering": (
        lambda x: request(sampling=NextSamplingParams(steering=x)),
        [],
        [1],
    ),
    "mm_features.scale": (with_scaled_image, 1.0, 2.0),
    "extra_args.steer": (lambda x: request(steer=x), None, 0),
    "extra_kwargs.x": (lambda x: request(pooling=PoolingParams(extra_kwargs={"x": x})), None, 1),
    "shift": (lambda x: request(kv_transfer_params={"shift": x}), None, 1),
    "ec_transfer_params.crop": (lambda x: request(ec_transfer_params={"crop": x}), None, 1),
}


@pytest.mark.parametrize("name", UNLISTED)
def test_an_unlisted_field_bypasses_when_it_is_set_and_not_waived(name, caplog):
    build, unset, value = UNLISTED[name]
    keys = outcome(build(unset))
    assert not isinstance(keys, str)
    assert outcome(build(value)) == "unlisted_field" and name in caplog.text
    assert outcome(build(value), adapter_for(waive=[name])) == keys


def test_a_caller_s_stand_in_may_have_any_attribute():
    fields = dict.fromkeys(("lora_request", "cache_salt", "prompt_embeds", "sampling_params"))
    stand_in = SimpleNamespace(all_token_ids=TOKENS, mm_features=[], note="mine", **fields)
    assert to_request(stand_in) == Request(TOKENS)


def test_a_pooling_request_bypasses_if_it_needs_every_token_or_has_token_types():
    def pooled(**params):
        return outcome(request(pooling=PoolingParams(**params)))

    assert pooled(task="embed", dimensions=8) == outcome(request())
    assert pooled(task="token_embed", skip_reading_prefix_cache=True) == "whole_prompt"
    assert pooled(extra_kwargs={"compressed_token_type_ids": 5}) == "refused_field"


def test_a_lora_that_is_read_as_fused_has_other_keys(tmp_path):
    folder = write_adapter(tmp_path, "weights")
    plain, fused = (
        SimpleNamespace(lora_name="a", lora_int_id=1, lora_path=str(folder), is_3d_lora_weight=flag)
        for flag in (False, True)
    )  # before 0.32 a LoRARequest lacks the field
    read = [
        to_request(build_request(Request(TOKENS), lora=lora))
        for lora in (lora_request("a", folder), plain, fused)
    ]
    assert read[0] == read[1] != read[2]


def test_a_streaming_request_is_checked_with_each_part():
    built = request()
    built.resumable = True
    tracked = adapter_for().track(built)
    assert tracked.start().writes and tracked.plan().writes
    built.sampling_params = SamplingParams(extra_args={"prefix_lm_len": 4})
    assert tracked.plan().writes == ()


class TestMediaThatAnotherEngineSaw:
    def test_a_placeholder_outside_every_span_bypasses(self):
        assert outcome(request(PICTURED, kv_transfer_params=FROM_NIXL)) == "placeholder"
        assert outcome(request([*PICTURED, IMAGE_TOKEN], media=[IMAGE])) == "placeholder"
        whole = request(PICTURED, media=[IMAGE], kv_transfer_params=FROM_NIXL)
        assert not isinstance(outcome(whole), str)

    def test_a_sampled_placeholder_and_a_span_without_one_are_cached(self):
        built = request(media=[IMAGE])
        built.append_output_token_ids([IMAGE_TOKEN])
        assert not isinstance(outcome(built), str)

    def test_a_placeholder_that_the_config_keeps_further_down_is_found(self):
        nested = {"model_config.hf_config.thinker_config": {"audio_token_index": 77}}
        adapter = adapter_for(changed(built_once(LLM), **nested))
        assert outcome(request([77, *TOKENS]), adapter) == "placeholder"
        assert not isinstance(outcome(request([77, *TOKENS]), adapter_for(built_once(LLM))), str)

    def test_with_no_known_placeholder_a_peer_s_kv_needs_the_operator_s_list(self):
        unnamed = changed(
            built_once(VLM), **{"model_config.hf_config": built_once(LLM).model_config.hf_config}
        )
        from_peer = request(kv_transfer_params=FROM_NIXL)
        assert outcome(from_peer, adapter_for(unnamed)) == "placeholder"
        plain = outcome(request(), adapter_for(unnamed))
        assert outcome(from_peer, adapter_for(unnamed, placeholder_token_ids=[7])) == plain


class TestBlocksThatARefusedRequestLeaves:
    def test_nothing_that_stands_on_them_is_stored_until_a_reset(self):
        adapter = adapter_for()
        refused = adapter.track(request(**SHIFTED))
        refused.start(local_hit_tokens=16)
        refused.finish()

        def stores(tokens, local_hit_tokens):
            plan = adapter.track(request(tokens)).start(local_hit_tokens)
            assert plan.reads
            return bool(plan.writes)

        assert not stores(TOKENS, 32) and adapter.bypasses["suspect_prefix"] == 1
        assert stores(TOKENS, 16)  # that block was there before the refused request
        assert stores([*TOKENS[:16], *range(48)], 32)
        adapter.prefix_cache_was_reset()
        assert stores(TOKENS, 32)

    @pytest.mark.parametrize("has_ended", [False, True])
    def test_a_block_that_it_fills_while_it_decodes_counts_too(self, has_ended):
        adapter = adapter_for()
        built = request(TOKENS[:10], **SHIFTED)
        refused = adapter.track(built)
        refused.start()
        built.append_output_token_ids(TOKENS[10:20])
        if has_ended:
            refused.finish()
        assert adapter.track(request()).start(16).writes == ()
