"""Carrier tokens and model names for LMCache's SDK. See docs/lmcache-sdk.md."""

from keyengine.adapters.common.carrier import Address
from keyengine.adapters.common.media import media_from_runs
from keyengine.adapters.sdk.addresses import address, model_name
from keyengine.adapters.sdk.requests import to_request
from keyengine.adapters.sdk.settings import to_config

__all__ = ["Address", "address", "media_from_runs", "model_name", "to_config", "to_request"]
