"""The TensorRT-LLM adapter's names, on stand-ins for its arguments and its request."""

from types import SimpleNamespace

from adapters.builders import trtllm_request
from keyengine import KeyEngine
from keyengine.adapters import sdk, trtllm
from release import names

CASES = {
    "defaults": {},
    "multimodal": {"hf_config": names.LLAVA},
    "fp8 KV": {"kv_dtype": "fp8"},
    "quantized": {"quant_config": SimpleNamespace(quant_algo="FP8", kv_cache_quant_algo="FP8")},
    "scaled rope": {"hf_config": names.LLAMA | {"rope_scaling": names.YARN}},
    "tensor parallel": {"tensor_parallel_size": 2},
    "MTP draft": {"speculative_config": SimpleNamespace(decoding_type="MTP")},
}


def _engine(hf_config=names.LLAMA, kv_dtype="auto", tensor_parallel_size=1, **more):
    llm_args = SimpleNamespace(
        model=names.MODEL,
        revision=names.COMMIT,
        dtype="auto",
        kv_cache_config=SimpleNamespace(dtype=kv_dtype, tokens_per_block=32),
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=1,
        **more,
    )
    return KeyEngine(trtllm.to_config(llm_args, hf_config, {"chunk_size": 8}))


def observe(case):
    engine = _engine(**CASES[case])
    found = {}
    for kind, request in names.requests(engine.config.chunk_size).items():
        built, options = trtllm_request(request)
        carrier = trtllm.CarrierRequests(engine, **options).wrap(built)
        keys = engine.keys(trtllm.to_request(built, **options))
        stored = engine.stored_names(keys, all_shards=True)
        found[kind] = [sdk.model_name(engine), carrier.get_tokens(0), *stored]
    return names.pin(engine.config, found)


def record():
    return {case: observe(case) for case in CASES}
