"""What all requests of one scheduler have in common."""

from typing import Any
from weakref import WeakKeyDictionary

from keyengine.adapters.common.bypass import Bypasses
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.options import Options
from keyengine.adapters.vllm.releases import Release
from keyengine.adapters.vllm.screening import Screen
from keyengine.adapters.vllm.suspects import SuspectBlocks
from keyengine.adapters.vllm.weights import LoadedWeights, PrefixCacheOrigins
from keyengine.engine import KeyEngine
from keyengine.logs import LogWriter


class SchedulerState:
    def __init__(self, vllm_config: Any, engine: KeyEngine, options: Options) -> None:
        self.release = Release.installed()
        self.weights = LoadedWeights(engine, options)
        self.prefix_cache = PrefixCacheOrigins(self.release)
        self.screen = Screen(vllm_config, engine.config)
        self.suspects = SuspectBlocks(vllm_config)
        self.bypasses = Bypasses()
        # By each one's `RequestKeys`, so that a connector that drops those leaks nothing.
        self.running: WeakKeyDictionary[object, VLLMRequest] = WeakKeyDictionary()
        self.log = None if options.request_log is None else LogWriter(options.request_log)
