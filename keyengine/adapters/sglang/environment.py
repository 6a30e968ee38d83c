"""The environment variables that depart from SGLang's defaults and may change KV."""

import os

from keyengine.adapters.common.census import Census, Kind, Role

_TRUTH = {"0": False, "false": False, "1": True, "true": True}
# Of the variables that SGLang reads without declaring them. The others are off by default.
_AD_HOC_DEFAULTS: dict[str, object] = {
    "AITER_BF16_FP8_MOE_BOUND": "256",
    "AITER_OPUS_STAGE2_FP8": True,
    "MUSE_MOE_BACKEND": "auto",
    "MUSE_MOE_FP4_MODE": "dot_scaled",
    "ROCM_QUICK_REDUCE_QUANTIZATION": "none",
    "SGLANG_AITER_FP8_PREFILL_ATTN": True,
}


def departing_variables(census: Census) -> dict[str, object]:
    """A variable that SGLang does not read is left out: clusters set many that only look alike."""
    from sglang.srt.environ import EnvField, Envs

    declared = {name: field for name, field in vars(Envs).items() if isinstance(field, EnvField)}
    harmless = set(census.names(Kind.ENVIRONMENT, Role.HARMLESS))
    departing = {}
    for name in sorted({*declared, *census.names(Kind.ENVIRONMENT)} - harmless):
        if name in declared:
            default = declared[name].default
            default = default() if callable(default) else default
            value = declared[name].get()
        else:
            default = _AD_HOC_DEFAULTS.get(name, False)
            text = os.environ.get(name, "").lower()
            value = _TRUTH.get(text, text) if text else default
        if value != default:
            departing[name] = value
    return departing
