"""Names for the chunks of an LLM's KV cache: hash(tokens, per-chunk extra keys)."""

from keyengine.config import Config
from keyengine.content import adapter_digest, media_id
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
from keyengine.extra_key import ExtraKey
from keyengine.identity import LoRA, Media, PromptEmbeds
from keyengine.key import CacheEngineKey, Keys, tenant_handle
from keyengine.phases import Plan
from keyengine.producers.base import Producer
from keyengine.request import Request
from keyengine.schema.legacy import LegacyKeys
from keyengine.tracker import Tracker

__version__ = "0.1.0"

__all__ = [
    "CacheEngineKey",
    "Config",
    "ConfigError",
    "ExtraKey",
    "IdentityError",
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
    "StoreError",
    "Tracker",
    "adapter_digest",
    "media_id",
    "tenant_handle",
]
