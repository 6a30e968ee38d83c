"""What all requests of one scheduler have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import ref

from keyengine.adapters.common.bypass import Bypasses
from keyengine.adapters.vllm.engine_core import EngineCoreLink
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.options import Options, refuse_ignored_checks
from keyengine.adapters.vllm.publisher import Publisher
from keyengine.adapters.vllm.releases import Release
from keyengine.adapters.vllm.screening import Screen
from keyengine.adapters.vllm.suspects import SuspectBlocks
from keyengine.adapters.vllm.weights import LoadedWeights, PrefixCacheOrigins
from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.legacy.doubts import CleanForDoubts
from keyengine.legacy.phases import PhasePolicy
from keyengine.logs.engine_log import EngineLog
from keyengine.logs.keying import check_keyable

if TYPE_CHECKING:
    from keyengine.adapters.vllm.followed import FollowedRequest

_made: ContextVar["list[SchedulerState] | None"] = ContextVar("keyengine_states", default=None)


class SchedulerState:
    def __init__(self, vllm_config: Any, engine: KeyEngine, options: Options) -> None:
        if options.checks_hits:
            refuse_ignored_checks(vllm_config)
        self.options = options
        self.release = Release.installed()
        self.marks_uuids = not self.release.marks_client_uuids  # since vLLM does not
        self._publisher = None
        if options.write_config is not None:
            version_file = options.weight_version_file
            self._publisher = Publisher(vllm_config, options.write_config, version_file)
        self.weights = LoadedWeights(engine, options, self._publisher)
        self.core = EngineCoreLink(self.weights)
        self.prefix_cache = PrefixCacheOrigins(self.release)
        self.screen = Screen(vllm_config, engine.config)
        self.suspects = SuspectBlocks(vllm_config)
        self.bypasses = Bypasses()
        self.doubts = CleanForDoubts(PhasePolicy.of(engine))
        # By each one's `RequestKeys`, so that a connector that drops those leaks nothing.
        self.running: dict[ref[Any], VLLMRequest] = {}
        self.log = _open_log(engine, options)
        # Whether `KeyedScheduler` makes the block hashes, so that a local hit is a right one.
        self.is_keyed = False
        self.stores_output = False  # whether the connector is known to key generated tokens
        # The requests that it follows, by the id() of vLLM's object.
        self.scheduled: dict[int, FollowedRequest] = {}
        self.publish(engine.config)
        if self._publisher is not None:
            self.core.report_loads()
        if (made := _made.get()) is not None:
            made.append(self)

    def publish(self, config: Config, suffix: str = "") -> None:
        """With `keyengine.write_config`, keep a file of `config` current. See `Publisher.add`."""
        if self._publisher is not None:
            self._publisher.add(config, suffix)

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
        if self.log is not None:
            self.log.close()


def _open_log(engine: KeyEngine, options: Options) -> EngineLog | None:
    keys_only = options.request_log_keys_only
    if options.request_log is None:
        if keys_only or options.request_log_max_bytes:
            raise ConfigError("the request log has options, but no path; set keyengine.request_log")
        return None
    if keys_only:
        check_keyable(engine.config)
    return EngineLog(
        options.request_log, max_bytes=options.request_log_max_bytes, keys_only=keys_only
    )


@contextmanager
def collecting_states() -> Iterator[list[SchedulerState]]:
    """Those that connectors make inside the block, wherever they keep their adapters."""
    made: list[SchedulerState] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)
