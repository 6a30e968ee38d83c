from adapters.builders import sdk_request, trtllm_request
from adapters.conformance import ALWAYS_HASHED, CHUNK, ENGINE, check, with_hashed_ids
from keyengine.adapters import sdk, trtllm

MP_ENGINE = ENGINE.derive(target="lmcache-mp")


def through_the_sdk(request):
    """What a stock server is given, and so all that it can tell requests apart by."""
    where = sdk.address(MP_ENGINE, sdk.to_request(sdk_request(request)))
    ends = range(CHUNK, len(where.tokens) + 1, CHUNK)
    return [(list(where.tokens[:end]), where.cache_salt) for end in ends]


def through_trtllm(request):
    built, options = trtllm_request(with_hashed_ids(request))
    return ENGINE.keys(trtllm.to_request(built, **options))


def test_the_sdk_path_conforms():
    check(through_the_sdk)


def test_the_tensorrt_llm_adapter_conforms():
    check(through_trtllm, "tags", "prompt_embeds", *ALWAYS_HASHED)
