"""What to tell LMCache's SDK in place of the model's name and the prompt."""

from typing import Any

from keyengine.adapters.common.carrier import Address, carrier_address, check_carries
from keyengine.adapters.sdk.requests import read_request
from keyengine.engine import KeyEngine
from keyengine.targets import lmcache_mp


def model_name(engine: KeyEngine) -> str:
    """The name under which the engine's workers register with the server, and the SDK connects."""
    check_carries(engine)
    return lmcache_mp.model_name(engine.scope)


def address(engine: KeyEngine, request: Any) -> Address:
    """Where the KV of `request` lives. It takes whatever `to_request` does, or raises."""
    check_carries(engine)
    return carrier_address(engine, read_request(request, engine.config.waive))
