"""Only a model whose prefix can be reused is let in."""

from types import SimpleNamespace

import pytest
from vllm.config import PoolerConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from engines.vllm.builders import LLM, RELEASE, build_config
from engines.vllm.configs import built_once, changed, ids_of, write_model
from keyengine import ConfigError
from keyengine.adapters.vllm import to_config

OFF = {"enable_prefix_caching": False}


def assert_refused(config, why, **how):
    with pytest.raises(ConfigError, match=why) as refusal:
        to_config(config, **how)
    assert refusal.value.reason == "prefix_not_reusable"


def pooling(**pooler):
    return build_config(
        LLM, runner="pooling", convert="embed", pooler_config=PoolerConfig(**pooler)
    )


def test_a_pooler_is_let_in_only_if_it_needs_no_more_than_the_last_token():
    assert_refused(pooling(seq_pooling_type="MEAN"), "every token")
    assert_refused(pooling(seq_pooling_type="CLS"), "every token")
    assert to_config(pooling(seq_pooling_type="LAST")).namespace["converted_to"] == "embed"


def test_an_encoder_is_refused():
    encoder = build_config(
        LLM, runner="pooling", convert="embed", hf_overrides={"is_causal": False}
    )
    assert_refused(encoder, "encoder_only")


@pytest.mark.parametrize(
    "override",
    [
        {"is_causal": False},
        {"use_bidirectional_attention": "all"},
        {"prefix_lm": True},
        {"canvas_length": 8},
        {"rswa_window": 128},
    ],
    ids=str,
)
def test_a_generative_model_whose_config_changes_the_mask_is_refused(override):
    [(name, value)] = override.items()
    for section in ("hf_config",) if name == "rswa_window" else ("hf_config", "hf_text_config"):
        config = changed(built_once(LLM), **{f"model_config.{section}.{name}": value})
        assert_refused(config, "both ways|where the prompt ends")


def test_attention_both_ways_within_an_image_is_let_in():
    within = {"model_config.hf_text_config.use_bidirectional_attention": "vision"}
    assert ids_of(changed(built_once(LLM), **within)) == ids_of(built_once(LLM))


def test_a_layer_that_only_the_workers_know_to_be_non_causal_is_refused():
    def specs(non_causal):  # only 0.32 to 0.34 have the field
        spec = SimpleNamespace(non_causal=non_causal)
        return SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec=spec)])

    assert_refused(built_once(LLM), "some of its layers", kv_cache_config=specs(True))
    assert ids_of(built_once(LLM), kv_cache_config=specs(False)) == ids_of(built_once(LLM))


def test_the_prefix_lm_scheduler_is_refused_and_no_other():
    def with_scheduler(name):
        return changed(built_once(LLM), **{"scheduler_config.scheduler_cls": name})

    prefix_lm = "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"
    assert_refused(with_scheduler(prefix_lm), "prefix LM")
    assert ids_of(with_scheduler("mine.Scheduler")) == ids_of(built_once(LLM))


def test_caching_that_a_model_turns_off_is_told_from_caching_that_the_operator_does(monkeypatch):
    class TurnsItOff(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(vllm_config):
            vllm_config.cache_config.enable_prefix_caching = False

    assert ids_of(build_config(LLM, cache=OFF)) == ids_of(built_once(LLM))
    monkeypatch.setitem(MODELS_CONFIG_MAP, "LlamaForCausalLM", TurnsItOff)
    assert_refused(build_config(LLM), "turns its own prefix cache off")
    assert_refused(build_config(LLM, cache=OFF), "turns its own prefix cache off")


if RELEASE >= (0, 35):

    @pytest.mark.parametrize("prefix_lm", [True, False])
    def test_hrm_text_is_refused(tmp_path, prefix_lm):
        settings = {"architectures": ["HrmTextForCausalLM"], "model_type": "hrm_text"}
        model = write_model(tmp_path, settings | {"prefix_lm": prefix_lm})
        assert_refused(build_config(model, max_model_len=512), "both ways|its own prefix cache")
