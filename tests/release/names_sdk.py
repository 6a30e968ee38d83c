"""The SDK adapter's names for ordinary model configs."""

from adapters.builders import sdk_request
from keyengine import KeyEngine
from keyengine.adapters import sdk
from release import names

SETTINGS = {"model": names.MODEL, "revision": "v1", "chunk_size": 8}
CASES = {
    "defaults": (names.LLAMA, {}),
    "multimodal": (names.LLAVA, {}),
    "scaled rope": (names.LLAMA | {"rope_scaling": names.YARN}, {}),
    "quantized": (names.LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}, {}),
    "two ranks": (names.LLAMA, {"world_size": 2, "kv_dtype": "float16"}),
}


def observe(case):
    hf_config, settings = CASES[case]
    engine = KeyEngine(sdk.to_config(hf_config, SETTINGS | settings))
    found = {}
    for kind, request in names.requests(engine.config.chunk_size).items():
        given = sdk_request(request)
        address = sdk.address(engine, given)
        stored = engine.stored_names(engine.keys(sdk.to_request(given)), all_shards=True)
        found[kind] = [address.model_name, address.tokens, address.cache_salt, *stored]
    return names.pin(engine.config, found)


def record():
    return {case: observe(case) for case in CASES}
