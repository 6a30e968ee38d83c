"""vLLM's real Scheduler and worker-side connector driver, around a model that is a hash.

Two things stand in for a GPU. The model writes into real paged tensors KV that depends on all
identity and on the KV before it, as read from those tensors, so one wrong chunk spoils all later
KV and the output. And `CPUMover` does the copies of LMCache's CUDA kernels for the in-process path.
"""

import contextlib
import copy
import hashlib
import pickle
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from engines.lmcache import releases
from engines.vllm.builders import (
    HAS_EMBEDS_MASK,
    IMAGE_TOKEN,
    RELEASE,
    VLM,
    build_config,
    build_request,
    content_id,
)
from keyengine import Media, Request
from keyengine.adapters.lmcache import stock as lmcache
from support import wait_until

lmcache_utils = lmcache.module("lmcache.inprocess.integration.vllm.utils")
LMCacheEngineBuilder = lmcache.module("lmcache.inprocess.v1.cache_engine").LMCacheEngineBuilder

BLOCK, CHUNK, LAYERS, HEAD = 16, 32, 2, 16
_ROW_BYTES = LAYERS * 2 * HEAD * 2
_LAYER_NAMES = [f"model.layers.{layer}.attn" for layer in range(LAYERS)]
CONNECTORS = {"inprocess": "KeyEngineConnector", "mp": "KeyEngineMPConnector"}


def prompt(*parts, **identity):
    """A number is that many fresh text tokens, a list is tokens, (content, length) is media."""
    tokens, mm = [], []
    for part in parts:
        if isinstance(part, tuple):
            mm.append(Media(content_id(part[0]), len(tokens), part[1]))
            part = [IMAGE_TOKEN] * part[1]
        tokens += text(part) if isinstance(part, int) else part
    return Request(tokens, mm=mm, **identity)


_texts = torch.Generator().manual_seed(5)


def text(count):
    """Tokens that no earlier call gave, so tests that share a cache stay apart."""
    return torch.randint(100, 40_000, (count,), generator=_texts).tolist()


class Blind:
    """The negative control: a producer that claims all identity and binds none."""

    name = "blind"
    covers = ("mm", "lora", "cache_salt", "prompt_embeds", "tags")

    def extra_keys(self, request):
        return []


def __getattr__(name):
    """LMCache's MP connector, less its reading of KV groups, which not every vLLM allows."""
    if name != "StockMPConnector":
        raise AttributeError(name)
    missing = {}
    if RELEASE >= (0, 32):
        with contextlib.suppress(ModuleNotFoundError):
            # First, so that it never keeps the stand-ins.
            lmcache.module("lmcache.integration.vllm.kv_cache_group_edits")
    else:
        missing["KVCacheSpecKind"] = mock.Mock()
    missing["get_kv_cache_spec_kind"] = None
    with mock.patch.multiple("vllm.v1.kv_cache_interface", create=True, **missing):
        from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

    class StockMPConnector(LMCacheMPConnector):
        def __init__(self, vllm_config, role, kv_cache_config=None):
            super().__init__(vllm_config, role, None)

        def get_loaded_kv_cache_group_ids(self, request):
            return (0,)

    return StockMPConnector


class Result(NamedTuple):
    kv: bytes
    output: list[int]
    computed: int  # positions that the model ran, over all preemptions
    hit: int  # the first of them


class CPUMover(lmcache.VLLMPagedMemLayerwiseGPUConnector):
    """Copies between paged tensors and LMCache's buffers. LMCache checks the base class."""

    def __init__(self, is_layerwise):
        self._is_layerwise = is_layerwise

    def get_shape(self, num_tokens):
        return torch.Size([num_tokens, 2, HEAD] if self._is_layerwise else [2, LAYERS, num_tokens])

    def _copy(self, buffer, layer, start, end, stores, kwargs):
        rows, slots = kwargs["kvcaches"][layer].view(-1, 2, HEAD), kwargs["slot_mapping"][start:end]
        if stores:
            buffer.copy_(rows[slots])
        else:
            skip = max(kwargs["vllm_cached_tokens"] - start, 0)
            rows[slots[skip:]] = buffer[skip:]

    def _copy_all(self, objects, starts, ends, stores, kwargs):
        for memory, start, end in zip(objects, starts, ends, strict=True):
            for layer in range(LAYERS):
                buffer = memory.tensor[:, layer].transpose(0, 1)
                self._copy(buffer, layer, start, end, stores, kwargs)

    def batched_from_gpu(self, objects, starts, ends, **kwargs):
        if not self._is_layerwise:
            return self._copy_all(objects, starts, ends, True, kwargs)
        return self._store_layers(objects, starts, ends, kwargs)

    def batched_to_gpu(self, *arguments, **kwargs):
        if not self._is_layerwise:
            return self._copy_all(*arguments, False, kwargs)
        return self._load_layers(*arguments, kwargs)

    def _store_layers(self, objects, starts, ends, kwargs):
        for layer in range(LAYERS):
            for memory, start, end in zip(objects[layer], starts, ends, strict=True):
                self._copy(memory.tensor, layer, start, end, True, kwargs)
            yield
        yield

    def _load_layers(self, starts, ends, kwargs):
        for layer in range(LAYERS):
            objects = yield
            for memory, start, end in zip(objects, starts, ends, strict=True):
                self._copy(memory.tensor, layer, start, end, False, kwargs)
        yield
        yield


def kv_cache_config(blocks, window=None):
    return releases.one_kv_group(_LAYER_NAMES, blocks, BLOCK, HEAD, window)


def new_attention_layer(blocks):
    return torch.zeros(blocks, 1, BLOCK, 2 * HEAD, dtype=torch.bfloat16)


def engine_config(
    path,
    options=None,
    *,
    stock=False,
    prefix_caching=False,
    transfer=None,
    ranks=1,
    text_config=None,
    cache=None,
    **more,
):
    """`path` is "inprocess", "mp", None for no connector, or any other that `transfer` names."""
    names = {
        "kv_connector": CONNECTORS.get(path),
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_load_failure_policy": "recompute",
        "engine_id": uuid.uuid4().hex[:8],
    }
    if stock and path == "mp":
        names |= {"kv_connector": "StockMPConnector", "kv_connector_module_path": __name__}
    elif stock:
        module = lmcache.release().module("lmcache.inprocess.integration.vllm.lmcache_connector_v1")
        names |= {"kv_connector": "LMCacheConnectorV1Dynamic", "kv_connector_module_path": module}
    if path == "inprocess":
        lmcache_utils._config_instance = None  # LMCache keeps one config for a process
        options = {"lmcache.chunk_size": CHUNK, "lmcache.max_local_cpu_size": 0.02} | options
    if ranks > 1:
        split = ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="mp")
        more["parts"] = {"parallel_config": split}
    small = {
        "num_hidden_layers": LAYERS,
        "num_attention_heads": ranks,
        "num_key_value_heads": ranks,
        "head_dim": HEAD,
    }
    config = build_config(
        VLM,
        options=options,
        transfer=names | (transfer or {}),
        cache={"enable_prefix_caching": prefix_caching} | (cache or {}),
        hf_overrides={"text_config": small | (text_config or {})},
        mm_processor_kwargs={"do_image_splitting": False},
        **more,
    )
    releases.resolve_kv_layout(config)
    return config


def join_process_group(config):
    if not parallel_state.model_parallel_is_initialized():
        with set_current_vllm_config(config):
            meeting = f"file://{tempfile.mkdtemp()}/ranks"
            parallel_state.init_distributed_environment(1, 0, meeting, 0, "gloo")
            parallel_state.initialize_model_parallel(1, 1, backend="gloo")


def _start_lmcache_engine(config):
    """LMCache's factory takes an engine that exists, and makes one only on an accelerator."""
    settings = lmcache_utils.lmcache_get_or_create_config()
    for name, value in config.kv_transfer_config.kv_connector_extra_config.items():
        if name.startswith("lmcache."):
            lmcache.validate_and_set_config_value(settings, name.removeprefix("lmcache."), value)
    metadata = lmcache.VllmServiceFactory(settings, config, "worker").get_or_create_metadata()
    mover = CPUMover(settings.use_layerwise)
    return LMCacheEngineBuilder.get_or_create(
        lmcache_utils.ENGINE_NAME, settings, metadata, mover, None, None
    )


def _forget_lmcache_engine():
    """LMCache keeps one engine for a process, and its own teardown hangs on Redis."""
    name = lmcache_utils.ENGINE_NAME
    LMCacheEngineBuilder._stat_loggers[name].shutdown()
    for table in ("_instances", "_cfgs", "_metadatas", "_stat_loggers"):
        getattr(LMCacheEngineBuilder, table).pop(name)


class Rank:
    """One worker: its KV cache, and its side of the connector."""

    def __init__(self, path, config, caches, number, kv):
        self.kv = kv
        self.connector = self.lmcache = None
        if path is None:
            return
        join_process_group(config)
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = number
        if path == "inprocess":
            self.lmcache = _start_lmcache_engine(config)
        try:
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, caches
            )
        finally:
            if path == "inprocess":
                _forget_lmcache_engine()
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self.driver = ActiveKVConnector(config, self.kv)

    def flush(self):
        backends = self.lmcache.storage_manager.storage_backends if self.lmcache else {}
        if remote := backends.get("RemoteBackend"):
            wait_until(lambda: not remote.put_tasks, "LMCache's last writes")


class Engine:
    """One vLLM instance. As under tensor parallelism, each rank's KV depends on all ranks'."""

    def __init__(self, path=None, options=None, *, blocks=512, **settings):
        self.path, self.weights = path, "base"
        self.config = config = engine_config(path, options or {}, **settings)
        config.cache_config.num_gpu_blocks = blocks
        caches = self._describe_caches(blocks)
        init_none_hash(sha256)
        count = config.parallel_config.world_size
        self.ranks = [Rank(path, config, caches, at, self._new_kv(blocks)) for at in range(count)]
        self._aggregator = KVOutputAggregator(count)
        self._layers = [tensor for rank in self.ranks for tensor in rank.kv.values()]
        self.worker, self.lmcache = self.ranks[0].connector, self.ranks[0].lmcache
        self.connector = None
        try:
            self.scheduler = releases.new_scheduler(config, caches, BLOCK)
        except BaseException:
            self.close()
            raise
        self.connector = self.scheduler.connector
        self._results, self._adapters, self._sampled, self._unreported = {}, {}, {}, []
        self.before_worker = None  # called between the scheduler's step and the worker's

    def _describe_caches(self, blocks):
        return kv_cache_config(blocks)

    def _new_kv(self, blocks):
        return {name: new_attention_layer(blocks) for name in _LAYER_NAMES}

    def add(self, request, **how):
        if self.config.cache_config.enable_prefix_caching:
            how["block_hasher"] = get_request_block_hasher(BLOCK, sha256)
        built = build_request(request, **how)
        self.scheduler.add_request(built)
        return built

    def run(self, request, **how):
        return self.run_all([request], **how)[0]

    def run_all(self, requests, **how):
        built = [self.add(request, **how) for request in requests]
        self.drain()
        return [self.result(request) for request in built]

    def result(self, built):
        return self._results.pop(built.request_id)._replace(output=list(built.output_token_ids))

    def drain(self, until=None):
        """Step until all requests are done and their blocks free."""
        deadline = time.monotonic() + 60
        while not (until() if until else not self.scheduler.requests):
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()
        if until is None:
            self.step()
            if not self.config.cache_config.enable_prefix_caching:
                # KV left in a free block must not pass for KV that was loaded.
                for tensor in self._layers:
                    tensor.zero_()

    def step(self):
        plan = self.scheduler.schedule()
        # Workers are other processes, and get a copy.
        plan.kv_connector_metadata = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
        if self.before_worker:
            self.before_worker(plan)
        request_ids = list(plan.num_scheduled_tokens)
        workers = [] if self.worker is None else self.ranks
        if not request_ids:
            time.sleep(0.001)
            self._report(plan, [rank.driver.no_forward(plan) for rank in workers], [])
            return
        with set_forward_context({}, self.config):
            for rank in workers:
                rank.driver.pre_forward(plan)
                for name in rank.kv:
                    rank.connector.wait_for_layer_load(name)
            sampled = [self._forward(name, plan.num_scheduled_tokens[name]) for name in request_ids]
            outputs = []
            for rank in workers:
                for name in rank.kv:
                    rank.connector.save_kv_layer(name, rank.kv[name], None)
                transfers = releases.post_forward(rank.driver, plan)
                outputs.append(releases.runner_output(request_ids, sampled, transfers))
        self._report(plan, outputs, sampled)

    def _report(self, plan, outputs, sampled):
        """With async scheduling the next step is planned before this one's output is seen."""
        if not outputs:
            output = releases.runner_output(list(plan.num_scheduled_tokens), sampled)
        elif len(outputs) == 1:
            [output] = outputs
        else:
            output = self._aggregator.aggregate([copy.copy(each) for each in outputs])
        self._unreported.append((plan, output))
        while len(self._unreported) > self.config.scheduler_config.async_scheduling:
            self.scheduler.update_from_output(*self._unreported.pop(0))

    def _forward(self, request_id, count):
        request = self.scheduler.requests[request_id]
        end = request.num_computed_tokens
        start = end - count
        blocks = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request_id)[0])
        slots = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end]
        state = hashlib.sha256(self._read(slots[:start]))
        weights = (self.weights, self._adapter_weights(request.lora_request))
        rows = bytearray()
        for position in range(start, end):
            is_known = position < request.num_tokens
            token = request.all_token_ids[position] if is_known else self._sampled[request_id]
            seed = state.digest() + repr((weights, token, _media_at(request, position))).encode()
            # Clearing a bit of each byte keeps every value a finite bfloat16.
            drawn = hashlib.shake_128(seed).digest(_ROW_BYTES * len(self.ranks))
            row = bytes(byte & 0xBF for byte in drawn)
            state.update(row)
            rows += row
        values = torch.frombuffer(rows, dtype=torch.bfloat16).view(count, -1, 2 * HEAD)
        for layer, tensor in enumerate(self._layers):
            tensor.view(-1, 2 * HEAD)[slots[start:]] = values[:, layer]
        before = self._results.get(request_id, Result(b"", [], 0, start))
        self._results[request_id] = before._replace(
            kv=self._read(slots), computed=before.computed + count
        )
        if end < request.num_tokens:
            return []
        self._sampled[request_id] = 100 + int.from_bytes(state.digest()[:2]) % 30_000
        return [self._sampled[request_id]]

    def _read(self, slots):
        layers = [tensor.view(-1, 2 * HEAD)[slots] for tensor in self._layers]
        return torch.stack(layers, 1).view(torch.uint8).numpy().tobytes()

    def _adapter_weights(self, lora):
        """As in vLLM, a slot is read at its first use, and again only when asked."""
        if lora is None:
            return None
        if lora.load_inplace or lora.lora_int_id not in self._adapters:
            weights = Path(lora.lora_path, "adapter_model.safetensors")
            self._adapters[lora.lora_int_id] = weights.read_text()
        return self._adapters[lora.lora_int_id]

    def close(self):
        if self.worker is None:
            return
        self.flush()
        # LMCache's in-process connector would end the ZMQ context of the whole process.
        if not hasattr(self.worker, "_lmcache_engine"):
            for side in filter(None, (self.connector, *(rank.connector for rank in self.ranks))):
                side.shutdown()
        for engine in filter(None, (rank.lmcache for rank in self.ranks)):
            # The one thread of LMCache's that would keep the process from ending.
            loop = engine.storage_manager.loop
            loop.call_soon_threadsafe(loop.stop)
        self.worker = None

    def flush(self):
        """Wait for the in-process engines' writes to their remote store."""
        for rank in self.ranks:
            rank.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class WrongKV(AssertionError):
    """The detector: a request did not end with the KV and the output of a cold run."""


def check(engine, cold, request, **how):
    """Run `request` with the cache and without, and say how many tokens hit."""
    return same(engine.run(request, **how), cold.run(request, **how)).hit


def same(result, cold_result):
    assert cold_result.hit == 0
    if (result.kv, result.output) != (cold_result.kv, cold_result.output):
        raise WrongKV(f"the KV differs from a cold run's, after a hit of {result.hit} tokens")
    return result


def _media_at(request, position):
    seen = []
    for feature in request.mm_features:
        span = feature.mm_position
        if span.offset <= position < span.offset + span.length:
            seen.append((feature.mm_hash, position - span.offset, span.length))
    embeds = request.prompt_embeds
    mask = request.prompt_is_token_ids if HAS_EMBEDS_MASK else None
    if embeds is not None and position < len(embeds) and not (mask and mask[position]):
        seen.append(embeds[position].tolist())
    return seen
