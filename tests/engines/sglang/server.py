"""SGLang's cache stack without a model: radix tree, pools, cache controller and storage backend.

All of it is real, except for what only CUDA can do: pinning host memory, events, and the kernel
that copies between the device pool and the host pool.
"""

import contextlib
import functools
import hashlib
import json
from types import SimpleNamespace

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import l2_transfer, registry
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.pool_host import mha
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler
from transformers import LlamaConfig

from support import wait_until

PAGE, SIZE, HEAD = 8, 1024, 16


class _Event:
    def __init__(self, **options):
        pass

    def query(self):
        return True

    def elapsed_time(self, other):
        return 0.0

    record = wait = synchronize = lambda self, *arguments: None


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def replace_cuda(monkeypatch):
    never_pinned = property(lambda pool: False, lambda pool, wanted: None)
    monkeypatch.setattr(mha.MHATokenToKVPoolHost, "pin_memory", never_pinned, raising=False)
    monkeypatch.setattr(mha, "transfer_kv_direct", _copy_rows, raising=False)
    monkeypatch.setattr(l2_transfer.device_module, "Event", _Event)


@functools.cache
def model_config(folder, **options):
    LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    return ModelConfig(folder, **options)


def true_kv(req, secret):
    """Stands for the model: a row for each position, from the prefix and from `secret`."""
    state, rows = hashlib.sha256(repr(secret).encode()), []
    for token in req.origin_input_ids + req.output_ids:
        state.update(token.to_bytes(8, "little"))
        rows.append(list(state.digest()[:HEAD]))
    return torch.tensor(rows, dtype=torch.bfloat16)[:, None]


class Server:
    def __init__(self, folder, storage, core=None, eagle=False, overrides="{}", **arguments):
        settings = {
            "radix_cache_backend": "keyengine",
            "enable_hierarchical_cache": True,
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "layer_first",
            "hicache_storage_backend": "file",
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend_extra_config": self.backend_settings(storage),
        } | arguments
        args = ServerArgs(model_path="dummy", device="cpu", page_size=PAGE, **settings)
        set_global_server_args_for_scheduler(args)
        self._stack = contextlib.ExitStack()
        one_rank = runtime_context.get_parallel().override(
            tp_rank=0, tp_size=1, pp_rank=0, pp_size=1
        )
        self._stack.enter_context(one_rank)
        self.pool = MHATokenToKVPool(SIZE, PAGE, torch.bfloat16, 1, HEAD, 1, "cpu", False)
        self.allocator = TokenToKVPoolAllocator(SIZE, torch.bfloat16, "cpu", self.pool, False)
        self.rows = ReqToTokenPool(8, 256, "cpu", False)
        params = CacheInitParams(
            False,
            self.rows,
            self.allocator,
            PAGE,
            is_eagle=eagle,
            enable_media_prefix=True,
            tree_core_backend=core,
        )
        context = registry.TreeCacheBuildContext(
            server_args=args,
            params=params,
            is_hybrid_swa=False,
            is_hybrid_ssm=False,
            enable_hierarchical_cache=settings["enable_hierarchical_cache"],
            disable_radix_cache=False,
            tp_worker=SimpleNamespace(register_hicache_layer_transfer_counter=lambda counter: None),
            model_config=model_config(str(folder), model_override_args=overrides),
            tp_size=1,
            tp_rank=0,
            tp_group=None,
        )
        try:
            self.cache = registry.create_tree_cache(context)
        except BaseException:
            self._stack.close()
            raise
        self._stack.callback(self.cache.shutdown)
        self.stop = self._stack.close

    @staticmethod
    def backend_settings(storage):
        return json.dumps({"prefetch_threshold": PAGE, "file_storage_path": str(storage)})

    def serve(self, req, secret=None, output=()):
        """Run a request as the scheduler would, check the KV that hit, and give its length."""
        cache = self.cache
        scheduler = SimpleNamespace(
            tree_cache=cache,
            enable_hicache_storage=cache.enable_storage,
            enable_lmcache=False,
            enable_unified_cache_external_linker=False,
        )
        Scheduler._prefetch_kvcache(scheduler, req)
        self._pump(lambda: cache.check_prefetch_progress(req.cache_request_handle), "the prefetch")
        req.init_next_round_input(cache)
        if req.host_hit_length:
            cache.load_back_threshold = 0
            assert cache.load_back(req.best_match_node, req=req)
            cache.ready_to_load_host_cache()
            cache.check_hicache_events()
            req.init_next_round_input(cache)
        hit, held = req.prefix_len, cache.prefix_device_indices(req)
        req.output_ids.extend(output)
        kv, keys = true_kv(req, secret), self.pool.get_key_buffer(0)
        assert torch.equal(keys[held], kv[:hit]), "the KV that hit is another request's"

        req.lock = cache.lock(req.last_node)
        fresh = self.allocator.alloc(len(kv) - hit)
        keys[fresh] = kv[hit:]
        self.rows.alloc([req])
        self.rows.write((req.kv.req_pool_idx, slice(0, len(kv))), torch.cat([held, fresh]))
        req.refresh_fill_ids()
        cache.checkpoint(req, up_to=len(kv))
        cache.unlock(req.lock)
        self.rows.free(req)
        self._pump(lambda: not cache.transfers_in_flight(), "the backup")
        return hit

    def flush(self):
        self.cache.reset()
        self.allocator.clear()

    def _pump(self, is_done, what):
        def step():
            self.cache.check_hicache_events()
            self.cache.flush_pending_backups()
            return is_done()

        wait_until(step, what)


def stored(tmp_path):
    return sorted(path.name for path in (tmp_path / "kv").rglob("*") if path.is_file())
