from adapters.conformance import ALWAYS_HASHED, ENGINE, check, with_hashed_ids
from engines.sglang.builders import IMAGE, engine_request
from keyengine.adapters.sglang import to_request
from keyengine.adapters.sglang.reqs import EXTRA_KEY_TAG


def through_sglang(request):
    tags = {EXTRA_KEY_TAG: str(sorted(request.tags.items()))} if request.tags else None
    req, options = engine_request(with_hashed_ids(request).replace(tags=tags))
    return ENGINE.keys(to_request(req, **options))


def test_the_adapter_conforms():
    # SGLang writes an item's pad values over its whole span, so spans neither overlap nor run out.
    unsupported = ["prompt_embeds", "lora.start", "mm.overlap", "mm.truncated", *ALWAYS_HASHED]
    check(through_sglang, *unsupported, placeholder=IMAGE)
