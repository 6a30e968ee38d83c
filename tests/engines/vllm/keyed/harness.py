"""The rig's engine under `KeyedScheduler`, and the ways to drive it that the rig lacks."""

import functools
from pathlib import Path
from unittest import mock

from vllm.config import LoRAConfig, SchedulerConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import core
from vllm.v1.request import RequestStatus

from engines.lmcache.rig import Engine, same
from engines.vllm.builders import build_request
from keyengine.adapters.vllm.scheduler import KeyedScheduler

KEYED = "keyengine.adapters.vllm.scheduler.KeyedScheduler"
NO_CONNECTOR = {"kv_connector": None}


def settings(is_keyed=True, *, options=None, is_async=False, budget=2048, **more):
    """For the rig's `Engine`. `options` go where an engine with no connector takes them."""
    scheduler = {"async_scheduling": is_async, "max_num_batched_tokens": budget, "max_num_seqs": 8}
    if is_keyed:
        scheduler["scheduler_cls"] = KEYED
    if options:
        more["parts"] = more.get("parts", {}) | {"additional_config": options}
    return {"prefix_caching": True, "scheduler": scheduler} | more


def keyed(**how):
    return Engine(**settings(**how))


def stock(**how):
    return Engine(**settings(False, **how))


def digests(engine, request):
    return [key.digest for key in engine.scheduler.key_engine.keys(request)]


def cold_run(request, weights="base", **how):
    """On an engine that has no cache, and has loaded no LoRA."""
    engine = _cold_engine()
    engine.weights = weights
    engine._adapters.clear()
    return engine.run(request, **how)


@functools.cache
def _cold_engine():
    return Engine()


def hit(engine, request, **how):
    """How many tokens hit. Raises `WrongKV` unless the KV and the output are a cold run's."""
    return same(engine.run(request, **how), cold_run(request, engine.weights, **how)).hit


def reload_lora(engine, lora):
    """What the workers do on `add_lora`."""
    weights = Path(lora.lora_path, "adapter_model.safetensors")
    if lora.load_inplace or lora.lora_int_id not in engine._adapters:
        engine._adapters[lora.lora_int_id] = weights.read_text()
    return True


class Stream:
    """A request whose prompt comes in parts. Each part gets `max_tokens` of output."""

    def __init__(self, engine, first, max_tokens):
        self._engine = engine
        self._how = {"max_tokens": max_tokens, "resumable": True}
        self.built = engine.add(first, **self._how)
        self._wait()

    def send(self, part):
        built = build_request(part, request_id=self.built.request_id, **self._how)
        self._engine.scheduler.add_request(built)
        self._wait()

    def close(self):
        self._engine.scheduler.finish_requests(
            self.built.request_id, RequestStatus.FINISHED_ABORTED
        )
        self._engine.drain()

    def _wait(self):
        waiting = RequestStatus.WAITING_FOR_STREAMING_REQ
        self._engine.drain(until=lambda: self.built.status is waiting)


class _Executor(mock.MagicMock):
    """No model is loaded. The rig's engine takes the workers' part."""

    max_concurrent_batches = 1

    def add_lora(self, lora):
        return reload_lora(self.engine, lora)

    def remove_lora(self, slot):
        return self.engine._adapters.pop(slot, None) is not None


def with_core(max_cpu_loras=4, *, start=Engine, is_keyed=True, options=None, **lora_options):
    """An engine whose scheduler was made by vLLM's real `EngineCore`, which is its `core`."""
    executor = _Executor()
    cores = []

    def make_core(config, caches, *_):
        # The last two would change the whole process.
        with (
            mock.patch.object(core.EngineCore, "_initialize_kv_caches", return_value=caches),
            mock.patch.multiple(core, freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT),
        ):
            cores.append(core.EngineCore(config, lambda _: executor, False))
        return cores[0].scheduler

    lora = LoRAConfig(max_loras=1, max_cpu_loras=max_cpu_loras, **lora_options)
    # The rig asks for the scheduler's class first, and then the core does.
    classes = [make_core, KeyedScheduler if is_keyed else Scheduler]
    with mock.patch.object(SchedulerConfig, "get_scheduler_cls", side_effect=classes):
        engine = start(**settings(is_keyed, options=options, parts={"lora_config": lora}))
    engine.core = cores[0]
    executor.engine = engine
    return engine
