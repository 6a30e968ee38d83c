"""What a connector's scheduler side holds: the engine's namespace, and each request's keys."""

import logging
from collections.abc import Mapping
from typing import Any

from keyengine.adapters.vllm.engine import make_engine
from keyengine.adapters.vllm.log_format import log_as_vllm_does
from keyengine.adapters.vllm.options import Options
from keyengine.adapters.vllm.request_keys import RequestKeys
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.engine import KeyEngine
from keyengine.errors import printable
from keyengine.legacy.phases import PhasePolicy

_logger = logging.getLogger("keyengine")


class VLLMAdapter:
    """Make one when the scheduler starts. It raises `ConfigError` for settings that are unsafe.

    It reads the `keyengine.*` options of `kv_connector_extra_config`. `fixed` holds the settings
    that the cache decides, and `legacy` the defaults of the [legacy] table. `kv_cache_config` is
    what vLLM gives the connector. For one thread.
    """

    def __init__(
        self,
        vllm_config: Any,
        *,
        legacy: Mapping[str, Any] | None = None,
        kv_cache_config: Any = None,
        **fixed: Any,
    ) -> None:
        log_as_vllm_does()
        options = Options.read(vllm_config)
        unversioned = make_engine(vllm_config, legacy, kv_cache_config=kv_cache_config, **fixed)
        # For `RequestKeys`; no part of the public surface.
        self.shared = SchedulerState(vllm_config, unversioned, options)
        engine = self.engine
        _announce(engine)
        _warn_of_media_ids(vllm_config.model_config, engine)

    @property
    def engine(self) -> KeyEngine:
        """The engine for the weights that were last named."""
        return self.shared.weights.engine

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went uncached, by reason."""
        return self.shared.bypasses.counts

    def track(self, engine_request: Any) -> RequestKeys:
        """Keep the result until the request ends, across preemption too."""
        return RequestKeys(self, engine_request)

    def set_weight_version(self, version: str | None) -> None:
        """Name the weights that are loaded from now on. None, during an update, stops all caching.

        Requests that hold KV of the earlier weights store nothing more.
        """
        self.shared.weights.set_version(version)

    def prefix_cache_was_reset(self) -> None:
        """Call from the connector's `reset_cache`. vLLM cannot reset while a request holds KV."""
        running = list(self.shared.running.values())  # the collector may drop some meanwhile
        if not any(request.num_computed_tokens for request in running):
            self.shared.prefix_cache.clear()
            self.shared.suspects.clear()

    def close(self) -> None:
        """Close the request log, and stop keeping the written config current."""
        self.shared.close()


def _announce(engine: KeyEngine) -> None:
    # vLLM shows only its own logger's INFO lines, and operators need this id for clean_for.
    logging.getLogger("vllm.keyengine").info(
        "keyengine: namespace %s, phase %s", engine.namespace_id, engine.config.phase
    )
    phase = PhasePolicy.of(engine)
    if phase.is_migrating and not phase.reads_legacy:
        _logger.warning(
            "phase 'dual' reads no legacy entry, since legacy.clean_for is not %r",
            engine.namespace_id,
        )


def _warn_of_media_ids(model: Any, engine: KeyEngine) -> None:
    media = model.multimodal_config
    takes_media = media is not None and not getattr(media, "language_model_only", False)
    if takes_media and model.model != engine.config.model:
        _logger.warning(
            "vLLM hashes the model's path into each media id, so from its first media item on a "
            "prompt is shared only with engines that load the model from %s; mount each copy "
            "there, and run all engines online or all with HF_HUB_OFFLINE",
            printable(model.model),
        )
