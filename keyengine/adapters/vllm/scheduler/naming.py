"""The engine that names one scheduler's blocks, and the state that it shares with a connector."""

import hashlib
import logging
import secrets
from typing import Any

from keyengine.adapters.common.weights_watch import with_weight_version
from keyengine.adapters.vllm.engine import check_weight_updates, refuse_separator
from keyengine.adapters.vllm.namespace import to_config
from keyengine.adapters.vllm.options import Options
from keyengine.adapters.vllm.releases import hash_lookahead
from keyengine.adapters.vllm.scheduler.connectors import Connectors
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.config import read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.producers.mm_hash import is_client_uuid
from keyengine.request.identity import Media
from keyengine.schema.v2 import Hasher

_logger = logging.getLogger("keyengine")

# How a connector cuts, spells and migrates its own entries. None of it bears on a block's hash.
_OF_A_STORE = frozenset(
    {
        "chunk_size",
        "kv_group_keeps",
        "kv_groups",
        "layers",
        "legacy",
        "mla",
        "partial_chunks",
        "phase",
        "target",
        "worker_id",
        "world_size",
        "write_legacy",
    }
)


class BlockNaming:
    """`of_connector` is the state of a connector's `VLLMAdapter`, if there is one."""

    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        block_tokens: int,
        connectors: Connectors,
        of_connector: SchedulerState | None,
    ) -> None:
        self.connectors = connectors
        self.block_tokens = block_tokens
        self.lookahead = hash_lookahead(vllm_config)
        self._mark = secrets.token_hex(16)
        options = Options.read(vllm_config) if of_connector is None else of_connector.options
        self._unversioned = self._make_engine(vllm_config, kv_cache_config, options)
        self.hash_bytes = Hasher(self._unversioned.config).digest_size
        self._versioned: dict[str | None, KeyEngine] = {}
        self._owns_state = of_connector is None
        self.shared = of_connector or SchedulerState(vllm_config, self._unversioned, options)
        self.shared.is_keyed = True
        media_options = self._unversioned.config.producer.get("mm_hash", {})
        self._trusts_uuids = bool(media_options.get("trust_uuids"))
        # vLLM shows only its own logger's INFO lines.
        logging.getLogger("vllm.keyengine").info(
            "keyengine: block hashes of %d tokens, in namespace %s",
            block_tokens,
            self.engine.namespace_id,
        )
        if not self._owns_state:  # the plain name is the connector's
            self.shared.publish(self._unversioned.config, ".blocks")

    @property
    def engine(self) -> KeyEngine:
        return self.engine_for(self.shared.weights.version)

    def engine_for(self, version: str | None) -> KeyEngine:
        if version not in self._versioned:
            self._versioned = {version: with_weight_version(self._unversioned, version)}
        return self._versioned[version]

    def is_local(self, item: Media) -> bool:
        """Whether the item's id, without a salt, means something in this engine only."""
        return is_client_uuid(item.identifier) and not self._trusts_uuids

    def local_name(self, item: Media) -> Media:
        """vLLM's caches of processed media and of the encoder's output trust a uuid that far."""
        claim = f"{self._mark}:{item.identifier}".encode(errors="surrogatepass")
        return Media(f"local:{hashlib.sha256(claim).hexdigest()}", item.offset, item.length)

    def close(self) -> None:
        if self._owns_state:
            self.shared.close()

    def _make_engine(self, vllm_config: Any, kv_cache_config: Any, options: Options) -> KeyEngine:
        settings = _block_settings(options)
        try:
            config = to_config(vllm_config, settings, kv_cache_config=kv_cache_config)
            check_weight_updates(vllm_config, options)
        except ConfigError as error:
            if self.connectors or settings:
                raise
            # With no connector no KV leaves the process, so any namespace is a safe one.
            _logger.warning("block hashes hold for this run of the engine only: %s", error)
            model = vllm_config.model_config
            engine = KeyEngine(
                {"model": model.model, "revision": self._mark, "kv_dtype": str(model.dtype)}
            )
        else:
            engine = KeyEngine(config)
        refuse_separator(engine)
        layout = self.connectors.unnamed_layout(engine.config, kv_cache_config)
        return engine.derive(
            chunk_size=self.block_tokens,
            lookahead=self.lookahead,
            namespace={"block_layout": layout} if layout else {},
        )


def _block_settings(options: Options) -> dict[str, Any]:
    stated = {} if options.config is None else read_settings(options.config)
    settings = {name: value for name, value in stated.items() if name not in _OF_A_STORE}
    producers = settings.get("producers")
    if isinstance(producers, list | tuple) and "placeholder_substitution" in producers:
        kept = [name for name in producers if name not in ("placeholder_substitution", "mm_hash")]
        settings["producers"] = ["mm_hash", *kept]
    return settings
