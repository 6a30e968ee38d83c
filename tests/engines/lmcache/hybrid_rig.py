"""The rig's engine, with KV groups made by hand: "all", a window's length, or "state".

Each token's KV depends on all that its groups hold for it, as read from the real blocks. So a
missing window or a wrong state spoils all later KV and the output.
"""

import hashlib

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from engines.lmcache import releases
from engines.lmcache.rig import BLOCK, HEAD, Engine, Result, new_attention_layer
from engines.vllm.builders import RELEASE
from keyengine.adapters.lmcache import stock

_DEVICES = "platform.devices" if stock.release().numbers >= (0, 5, 6) else "platform"
_ROW_BYTES = 2 * HEAD * 2
_PAGE_BYTES = BLOCK * _ROW_BYTES


def _group(layer, keeps, caches_states):
    if keeps != "state":
        window = None if keeps == "all" else keeps
        return releases.one_kv_group([layer], 1, BLOCK, HEAD, window).kv_cache_groups[0]
    shape = {"block_size": BLOCK, "shapes": ((_PAGE_BYTES // 2,),), "dtypes": (torch.bfloat16,)}
    if RELEASE < (0, 35):
        mode = "align" if caches_states else "none"
        return interface.KVCacheGroupSpec(
            [layer], interface.MambaSpec(**shape, mamba_cache_mode=mode)
        )
    spec = interface.MambaSpec(**shape)
    config = managers.MambaManager.layer_config(spec, enable_prefix_caching=caches_states)
    return interface.KVCacheGroup.from_layers({layer: config})


def _draw(seed, size):
    # Clearing a bit of each byte keeps every value a finite bfloat16.
    return bytes(byte & 0xBF for byte in hashlib.shake_128(seed).digest(size))


class HybridEngine(Engine):
    """`step` is the most tokens that a step computes."""

    is_memory_shared = True  # as a GPU's is: a server can map it where it lies
    state_padding = 0  # bytes of a page that a state leaves unused

    def __init__(self, groups, path=None, options=None, *, step=2048, caches_states=True, **more):
        self.groups = groups
        self._groups = {f"model.layers.{at}.mixer": keeps for at, keeps in enumerate(groups)}
        self._caches_states = caches_states
        if "state" in groups and RELEASE < (0, 35):
            more["cache"] = {"mamba_cache_mode": "align"}
        limits = {"max_num_batched_tokens": step, "max_num_seqs": 8, "enable_chunked_prefill": True}
        more["scheduler"] = limits | more.get("scheduler", {})
        if path == "mp":
            more["transfer"] = {"kv_connector": "KeyEngineHybridConnector"} | more.get(
                "transfer", {}
            )
        super().__init__(path, options, prefix_caching=True, **more)

    def _describe_caches(self, blocks):
        groups = [_group(*pair, self._caches_states) for pair in self._groups.items()]
        return interface.KVCacheConfig(blocks, [], groups)

    def _new_kv(self, blocks):
        layers = {
            layer: torch.zeros(blocks, 1, 1, _PAGE_BYTES, dtype=torch.int8)[
                ..., self.state_padding :
            ]
            if keeps == "state"
            else new_attention_layer(blocks)
            for layer, keeps in self._groups.items()
        }
        if self.is_memory_shared and self.path:
            for tensor in layers.values():
                stock.module(f"lmcache.v1.{_DEVICES}.cpu.shm").migrate_to_shm_and_wrap(tensor)
        return layers

    def forget(self):
        """Empty vLLM's own cache, so that a hit is LMCache's."""
        self.drain(until=self.scheduler.reset_prefix_cache)
        for tensor in self._layers:
            tensor.zero_()

    def run_afresh(self, request, **how):
        self.forget()
        return self.run(request, **how)

    def _forward(self, request_id, count):
        request = self.scheduler.requests[request_id]
        end = request.num_computed_tokens
        start = end - count
        tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        layers = [
            (_State if keeps == "state" else _Attention)(rank.kv[layer], table, keeps, start)
            for rank in self.ranks
            for (layer, keeps), table in zip(self._groups.items(), tables, strict=True)
        ]
        weights = (self.weights, self._adapter_weights(request.lora_request))
        for position in range(start, end):
            is_known = position < request.num_tokens
            token = request.all_token_ids[position] if is_known else self._sampled[request_id]
            seen = b"".join(layer.seen() for layer in layers)
            hidden = hashlib.sha256(seen + repr((weights, token)).encode()).digest()
            for number, layer in enumerate(layers):
                layer.add(position, hidden + bytes([number]))
        for layer in layers:
            layer.finish(end)
        before = self._results.get(request_id, Result(b"", [], 0, start))
        self._results[request_id] = before._replace(kv=hidden, computed=before.computed + count)
        if end < request.num_tokens:
            return []
        self._sampled[request_id] = 100 + int.from_bytes(hidden[:2]) % 30_000
        return [self._sampled[request_id]]


class _Attention:
    def __init__(self, tensor, table, keeps, start):
        self._rows = tensor.view(torch.uint8).view(-1, _ROW_BYTES).numpy()
        self._table = table
        self._reach = 1 << 30 if keeps == "all" else keeps - 1
        self._past = [self._row(at).tobytes() for at in range(max(start - self._reach, 0), start)]

    def _row(self, position):
        return self._rows[self._table[position // BLOCK] * BLOCK + position % BLOCK]

    def seen(self):
        return b"".join(self._past[-self._reach :])

    def add(self, position, seed):
        self._past.append(_draw(seed, _ROW_BYTES))
        self._row(position)[:] = memoryview(self._past[-1])

    def finish(self, end):
        """Each token's KV is in place already."""


class _State:
    """As in vLLM, a step reads the block where the last step ended, and writes where it ends."""

    def __init__(self, tensor, table, keeps, start):
        self._pages = tensor.view(torch.uint8).view(-1, _PAGE_BYTES).numpy()
        self._table = table
        self._state = self._page(start).tobytes() if start else b""

    def _page(self, end):
        return self._pages[self._table[(end - 1) // BLOCK]]

    def seen(self):
        return self._state

    def add(self, position, seed):
        self._state = hashlib.shake_128(seed).digest(_PAGE_BYTES)

    def finish(self, end):
        self._page(end)[:] = memoryview(self._state)
