"""Names for the chunks of an LLM's KV cache: hash(tokens, per-chunk extra keys)."""

from keyengine._util import moved as _moved
from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import (
    ConfigError,
    IdentityError,
    KeyEngineError,
    KeyFormatError,
    LimitError,
    LogError,
    MigrationError,
    ProducerError,
    RequestError,
    StoreError,
)
from keyengine.key import CacheEngineKey, KeyChain, Keys, Scope, tenant_handle
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.plan import Plan
from keyengine.producers.base import Producer
from keyengine.request import Request
from keyengine.request.content import adapter_digest, media_id
from keyengine.request.extra_key import ExtraKey
from keyengine.request.identity import LoRA, Media, PromptEmbeds
from keyengine.tracker import Tracker

__version__ = "0.1.0"

_moved.keep_released_names()

__all__ = [
    "CacheEngineKey",
    "Config",
    "ConfigError",
    "ExtraKey",
    "IdentityError",
    "KeyChain",
    "KeyEngine",
    "KeyEngineError",
    "KeyFormatError",
    "Keys",
    "LegacyKeys",
    "LimitError",
    "LoRA",
    "LogError",
    "Media",
    "MigrationError",
    "Plan",
    "Producer",
    "ProducerError",
    "PromptEmbeds",
    "Request",
    "RequestError",
    "Scope",
    "StoreError",
    "Tracker",
    "adapter_digest",
    "media_id",
    "tenant_handle",
]
