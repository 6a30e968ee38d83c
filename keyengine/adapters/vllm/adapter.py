"""What a connector's scheduler side holds: the engine's namespace, and each request's keys.

Nothing here raises for one request. A request that cannot be keyed gets an empty plan.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from keyengine.adapters.bypass import Bypasses
from keyengine.adapters.vllm.lora_files import AdapterWatch
from keyengine.adapters.vllm.namespace import to_config
from keyengine.adapters.vllm.options import Options, read_weight_version, write_config
from keyengine.adapters.vllm.requests import lmcache_options, read_media, read_request
from keyengine.config import read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, IdentityError, KeyEngineError
from keyengine.identity import LoRA
from keyengine.logs import LogWriter
from keyengine.phases import Plan
from keyengine.request import TAG_PREFIX
from keyengine.schema.legacy import LegacyKeys
from keyengine.tracker import Tracker

_logger = logging.getLogger("keyengine")
_BYPASS = Plan((), ())


def make_engine(
    vllm_config: Any, legacy: Mapping[str, Any] | None = None, **fixed: Any
) -> KeyEngine:
    """The engine that the connector's options describe. `legacy` holds defaults for [legacy]."""
    options = Options.read(vllm_config)
    settings = {} if options.config is None else read_settings(options.config)
    stated = settings.get("legacy", {})
    if legacy and isinstance(stated, Mapping):
        if stated.get("path", legacy["path"]) != legacy["path"]:
            raise ConfigError(
                f"legacy.path is {stated['path']!r}, but this connector reads the entries of "
                f"LMCache's {legacy['path']!r} path; remove the setting"
            )
        settings["legacy"] = {**legacy, **stated}
    engine = KeyEngine(to_config(vllm_config, settings, **fixed))
    if engine.config.separator:
        raise ConfigError("vLLM reuses prefixes only; remove separator from the keyengine config")
    if options.weight_version_file is None:
        if getattr(vllm_config, "weight_transfer_config", None) is not None:
            raise ConfigError(
                "this engine takes weight updates, and vLLM does not report them to a connector; "
                "set keyengine.weight_version_file, and rewrite that file with each update",
                reason="weight_updates",
            )
    elif engine.config.phase == "legacy":
        raise ConfigError(
            "a legacy key cannot hold a weight version; remove keyengine.weight_version_file, or "
            "use phase 'dual' or 'native'",
            reason="weight_updates",
        )
    return engine


def for_weights(engine: KeyEngine, version: str | None) -> KeyEngine:
    return engine if version is None else engine.derive(namespace={"weight_version": version})


class VLLMAdapter:
    """Make one when the scheduler starts. It raises `ConfigError` for settings that are unsafe.

    It reads the `keyengine.*` options of `kv_connector_extra_config`. `fixed` holds the settings
    that the cache decides, and `legacy` the defaults of the [legacy] table. For one thread.
    """

    def __init__(
        self, vllm_config: Any, *, legacy: Mapping[str, Any] | None = None, **fixed: Any
    ) -> None:
        from vllm import __version__

        self._options = options = Options.read(vllm_config)
        self._base = self._engine = make_engine(vllm_config, legacy, **fixed)
        release = tuple(map(int, re.findall("[0-9]+", __version__)[:2]))
        self._marks_uuids = release < (0, 35)
        self._prefix_cache_knows_paths = release >= (0, 32)
        self._watch = AdapterWatch(trust_new=options.trust_new_adapters)
        self._bypasses = Bypasses()
        self._live: WeakSet[RequestKeys] = WeakSet()
        self._knows_weights = True
        self._version: str | None = None
        self._updates = 0
        # For each name under which vLLM's own prefix cache files KV, the weights that made it.
        self._local_weights: dict[object, set[object]] = {}
        self._follow_version_file()
        self._log = None if options.request_log is None else LogWriter(options.request_log)
        self._announce()

    @property
    def engine(self) -> KeyEngine:
        """The engine for the weights that were last named."""
        self._follow_version_file()
        return self._engine

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went uncached, by reason."""
        return self._bypasses.counts

    def track(self, engine_request: Any) -> "RequestKeys":
        """Keep the result until the request ends, across preemption too."""
        keys = RequestKeys(self, engine_request)
        self._live.add(keys)
        return keys

    def set_weight_version(self, version: str | None) -> None:
        """Name the weights that are loaded from now on. None, during an update, stops all caching.

        Requests that hold KV of the earlier weights store nothing more.
        """
        if (version is not None, version) == (self._knows_weights, self._version):
            return
        self._updates += 1
        self._version = version
        self._knows_weights = version is not None and self._base.config.phase != "legacy"
        if version is not None:
            self._engine = for_weights(self._base, version)

    def prefix_cache_was_reset(self) -> None:
        """Call from the connector's `reset_cache`. vLLM cannot reset while a request holds KV."""
        if not any(keys._holds_kv() for keys in self._live):
            self._local_weights.clear()

    def close(self) -> None:
        if self._log is not None:
            self._log.close()

    def _follow_version_file(self) -> None:
        if self._options.weight_version_file is not None:
            self.set_weight_version(read_weight_version(self._options.weight_version_file))

    def _announce(self) -> None:
        config = self._engine.config
        # vLLM shows only its own logger's INFO lines, and operators need this id for clean_for.
        logging.getLogger("vllm.keyengine").info(
            "keyengine: namespace %s, phase %s", self._engine.namespace_id, config.phase
        )
        if config.phase == "dual" and not self._engine.clean_for_matches:
            _logger.warning(
                "phase 'dual' reads no legacy entry, since legacy.clean_for is not %r",
                self._engine.namespace_id,
            )
        if self._options.write_config is not None:
            write_config(config, self._options.write_config)

    def _loaded_weights(self, lora_request: Any) -> tuple[int, LoRA | None]:
        self._follow_version_file()
        if not self._knows_weights:
            raise IdentityError(
                "no weight version names the weights that are loaded; write one to "
                "keyengine.weight_version_file when the update is done",
                reason="weights_unknown",
            )
        return self._updates, lora_request and self._watch.identify(lora_request)

    def _note_local_kv(self, lora_request: Any, weights: object) -> bool:
        """Whether all that vLLM's prefix cache can give this request was made by `weights`."""
        name: object = lora_request and lora_request.lora_name
        if lora_request and self._prefix_cache_knows_paths:
            name = name, lora_request.lora_path
        seen = self._local_weights.setdefault(name, set())
        if len(seen) < 2:
            seen.add(weights)
        return len(seen) == 1


class RequestKeys:
    """One tracker that follows one vLLM request, as it decodes, streams or is preempted."""

    def __init__(self, adapter: VLLMAdapter, engine_request: Any) -> None:
        self._adapter, self._source = adapter, engine_request
        self._tracker: Tracker | None = None
        self._weights: tuple[int, LoRA | None] | None = None
        self._is_refused = self._is_counted = self._used_legacy = False
        self._may_write = True

    def start(self, local_hit_tokens: int = 0) -> Plan:
        """The plan of a request that holds no KV of its own yet: a new one, or a preempted one.

        `local_hit_tokens` is what vLLM's own prefix cache gives it. If other weights may have
        made that KV, the plan writes nothing.
        """
        adapter, lora_request = self._adapter, self._source.lora_request
        self._is_refused, weights = False, None
        try:
            weights = adapter._loaded_weights(lora_request)
            if self._tracker is None or weights != self._weights:
                self._tracker = None
                self._tracker, self._weights = self._new_tracker(weights[1]), weights
        except KeyEngineError as error:
            self._refuse(error)
        made_by = weights and (adapter._version, weights[1])
        self._may_write = adapter._note_local_kv(lora_request, made_by) or not local_hit_tokens
        if not (self._may_write or self._is_refused):
            self._count(
                IdentityError(
                    "vLLM's prefix cache may hold KV of earlier weights, so nothing built on it "
                    "is stored; reset the prefix cache together with the connector's",
                    reason="stale_prefix_cache",
                )
            )
        return self._current_plan()

    def plan(self) -> Plan:
        """The plan for the tokens that the request has now. Ask again before each store."""
        if self._tracker is None and not self._is_refused:
            return self.start(self._source.num_computed_tokens)
        if not self._is_refused:
            try:
                if self._adapter._loaded_weights(self._source.lora_request) != self._weights:
                    raise IdentityError(
                        "the weights changed while the request ran, so its KV is of no one version",
                        reason="weights_changed",
                    )
            except KeyEngineError as error:
                self._refuse(error)
                self._adapter._note_local_kv(self._source.lora_request, None)
        return self._current_plan()

    def finish(self) -> None:
        """Call when the request ends. It goes to the request log, if there is one."""
        self._adapter._live.discard(self)
        log, source = self._adapter._log, self._source
        if log is None:
            return
        try:
            lora = self._weights and self._weights[1]
            if lora is None and source.lora_request is not None:
                lora = LoRA(source.lora_request.lora_name)
            request = read_request(source, lora, mark_uuids=self._adapter._marks_uuids)
            log.write(request, request_id=source.request_id, bypassed=not self._used_legacy)
        except KeyEngineError as error:
            _logger.warning("a request is missing from the request log: %s", error)

    def _holds_kv(self) -> bool:
        return bool(self._source.num_computed_tokens)

    def _new_tracker(self, lora: LoRA | None) -> Tracker:
        source = self._source
        self._prompt_tokens, self._media_count = source.num_prompt_tokens, len(source.mm_features)
        self._tags = _tags(source)
        request = read_request(source, lora, mark_uuids=self._adapter._marks_uuids)
        return self._adapter._engine.track(request)

    def _current_plan(self) -> Plan:
        if self._is_refused or self._tracker is None:
            return _BYPASS
        try:
            self._catch_up(self._tracker)
            plan = self._tracker.plan
            if not plan.reads:
                raise IdentityError(
                    f"a legacy key would lose this request's identity ({plan.no_legacy}); phases "
                    "'dual' and 'native' cache it",
                    reason=f"legacy_{plan.no_legacy}",
                )
        except KeyEngineError as error:
            self._tracker = None
            self._refuse(error)
            return _BYPASS
        self._used_legacy |= isinstance(plan.reads[-1], LegacyKeys)
        return plan if self._may_write else Plan(plan.reads, (), plan.no_legacy)

    def _catch_up(self, tracker: Tracker) -> None:
        source, media = self._source, []
        if getattr(source, "resumable", False):
            if _tags(source) != self._tags:
                raise IdentityError(
                    "a streaming request changed its tags; send the same ones with each part",
                    reason="tags_changed",
                )
            # A new part takes the place of the last output token, and only the prompt is settled.
            tracker.truncate(self._prompt_tokens)
            media = read_media(
                source.mm_features[self._media_count :],
                source.lora_request is not None,
                mark_uuids=self._adapter._marks_uuids,
            )
            self._prompt_tokens = source.num_prompt_tokens
            self._media_count += len(media)
        if media or source.num_tokens > tracker.token_count:
            tracker.extend(source.all_token_ids[tracker.token_count :], media)

    def _refuse(self, error: KeyEngineError) -> None:
        self._is_refused = True
        self._count(error)

    def _count(self, error: KeyEngineError) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._adapter._bypasses.record(error)


def _tags(engine_request: Any) -> dict[str, Any]:
    options = lmcache_options(engine_request)
    return {name: value for name, value in options.items() if name.startswith(TAG_PREFIX)}
