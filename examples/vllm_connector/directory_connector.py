"""A whole vLLM connector over a keyengine store. docs/writing-a-connector.md walks through it.

It copies whole blocks, so it works with any KV layout whose first axis is the block. It serves one
rank and one KV group, and copies in line: it is a guide, not a fast cache. With `portable = true`
on a CPU it stores them as transformers does, so that the two serve each other.
"""

from dataclasses import dataclass, field

from block_payloads import RawBlocks, TransformersChunks
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)

from keyengine import ConfigError, StoreError
from keyengine.adapters.vllm import VLLMAdapter, to_config
from keyengine.stores import open_store


@dataclass
class Copies(KVConnectorMetadata):
    """Pairs of a stored name and a block. Workers get names, and never compute a key."""

    loads: list[tuple[str, int]] = field(default_factory=list)
    stores: list[tuple[str, int]] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)  # the requests that the loads are for


class DirectoryConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        if vllm_config.parallel_config.world_size > 1 or len(kv_cache_config.kv_cache_groups) > 1:
            raise ConfigError("DirectoryConnector serves one rank and one KV group")
        options = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._store = open_store(options["store"], create=True)
        own = to_config(
            vllm_config, options.get("keyengine.config"), kv_cache_config=kv_cache_config
        )
        is_shared = own.portable and TransformersChunks.fit(own, vllm_config.model_config)
        self._payloads = TransformersChunks() if is_shared else RawBlocks()
        self._block_size = vllm_config.cache_config.block_size
        self._failed_blocks = set()
        self._loaded = set()
        if role == KVConnectorRole.SCHEDULER:
            self.adapter = VLLMAdapter(
                vllm_config,
                kv_cache_config=kv_cache_config,
                stored_layout=self._payloads.layout,
                chunk_size=self._block_size,
                phase="native",
            )
            self._requests = {}
            self._hits = {}
            self._blocks = {}
            self._copies = Copies()

    # The scheduler's side

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.request_id not in self._requests:
            self._requests[request.request_id] = request, self.adapter.track(request)
        _, keys = self._requests[request.request_id]
        # The last token is always computed, for its logits.
        usable = (request.num_tokens - 1) // self._block_size
        names = self._names(keys.start(num_computed_tokens).reads)[:usable]
        first = num_computed_tokens // self._block_size
        count = [*self._store.contains(names[first:]), False].index(False)
        self._hits[request.request_id] = first, names[first : first + count]
        # True makes the request wait for its load, so that nothing is computed on a failed one.
        return count * self._block_size, count > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        first, names = self._hits.pop(request.request_id, (0, []))
        names = names[: num_external_tokens // self._block_size]
        self._blocks[request.request_id] = block_ids = list(blocks.get_block_ids()[0])
        self._copies.loads += zip(names, block_ids[first:], strict=False)
        if names:
            self._copies.waiting.add(request.request_id)
            _, keys = self._requests[request.request_id]
            keys.count_hit(schema=2, tokens=num_external_tokens)

    def build_connector_meta(self, scheduler_output):
        cached = scheduler_output.scheduled_cached_reqs
        for request_id, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            # A request that resumes may list again the blocks that it was allocated.
            known = self._blocks[request_id]
            if added and added[0][:1] != known[:1]:
                known += added[0]
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, keys = self._requests[request_id]
            first = request.num_computed_tokens // self._block_size
            last = (request.num_computed_tokens + count) // self._block_size
            if last > first:
                names = self._names(keys.plan().writes)[first:last]
                self._copies.stores += zip(names, self._blocks[request_id][first:], strict=False)
        copies = self._copies
        self._copies = Copies()
        return copies

    def request_finished(self, request, block_ids):
        self._hits.pop(request.request_id, None)
        self._blocks.pop(request.request_id, None)
        if request.request_id in self._requests:
            self._requests.pop(request.request_id)[1].finish()
        return False, None

    def reset_cache(self):
        self.adapter.prefix_cache_was_reset()

    def _names(self, chains):
        """A request that bypasses the cache has no chain, and so no names."""
        return self.adapter.engine.stored_names(chains[0]) if chains else []

    # The worker's side

    def register_kv_caches(self, kv_caches):
        self._layers = kv_caches

    def start_load_kv(self, forward_context, **kwargs):
        copies = self._get_connector_metadata()
        self._loaded |= copies.waiting
        for name, block in copies.loads:
            if not self._load(name, block):
                self._failed_blocks.add(block)

    def wait_for_save(self):
        for name, block in self._get_connector_metadata().stores:
            self._store.put(name, self._payloads.dump(name, self._parts_of(block)))

    def _load(self, name, block):
        payload = self._store.get(name)
        if payload is None:  # evicted since the lookup
            return False
        try:
            self._payloads.load(name, payload, self._parts_of(block))
        except StoreError:  # damaged, so the next lookup must not find it again
            self._store.delete(filter(None, self._store.find([name])))
            return False
        return True

    def _parts_of(self, block):
        return {layer: kv[block] for layer, kv in self._layers.items()}

    def get_finished(self, finished_req_ids):
        loaded = self._loaded
        self._loaded = set()
        return None, loaded

    def get_block_ids_with_load_errors(self):
        failed = self._failed_blocks
        self._failed_blocks = set()
        return failed

    def wait_for_layer_load(self, layer_name):
        """start_load_kv has loaded every layer."""

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        """wait_for_save stores every layer."""
