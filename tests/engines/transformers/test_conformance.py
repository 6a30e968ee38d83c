from adapters.conformance import ENGINE, check
from engines.transformers.builders import engine_request
from keyengine.adapters.transformers import to_request


def through_transformers(request):
    return ENGINE.keys(to_request(engine_request(request)))


def test_the_adapter_conforms():
    check(through_transformers, "prompt_embeds")
