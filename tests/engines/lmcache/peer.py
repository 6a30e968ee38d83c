"""A prefill/decode connector between two engines of one process.

It stands in for NIXL's, which needs an accelerator, and speaks the same `kv_transfer_params`: the
prefill engine holds a request's blocks past its end, and the decode engine loads while it waits.
"""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

PEER = {"kv_connector": "PeerConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
SENT = {}  # by the prefill request's id, each layer's blocks


@dataclass
class Moves(KVConnectorMetadata):
    sends: dict  # from a request's id to its blocks
    loads: dict  # from a request's id to the prefill request's, and the blocks to fill


class PeerConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config=None):
        super().__init__(vllm_config, role, kv_cache_config)
        self._next = Moves({}, {})

    def get_num_new_matched_tokens(self, request, local_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        return request.num_prompt_tokens - local_tokens, True

    def update_state_after_alloc(self, request, blocks, external_tokens):
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill") and external_tokens:
            source = params["remote_request_id"]
            self._next.loads[request.request_id] = (source, blocks.get_block_ids()[0])
            params["do_remote_prefill"] = False

    def request_finished(self, request, blocks):
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False, None
        self._next.sends[request.request_id] = blocks
        return True, {"do_remote_prefill": True, "remote_request_id": request.request_id}

    def request_finished_all_groups(self, request, blocks):
        return self.request_finished(request, blocks[0])

    def build_connector_meta(self, scheduler_output):
        moves = self._next
        self._next = Moves({}, {})
        return moves

    def register_kv_caches(self, kv_caches):
        self._layers = list(kv_caches.values())

    def get_finished(self, finished_req_ids):
        moves = self._get_connector_metadata()
        for request_id, blocks in moves.sends.items():
            SENT[request_id] = [layer[blocks].clone() for layer in self._layers]
        for source, blocks in moves.loads.values():
            for layer, sent in zip(self._layers, SENT[source], strict=True):
                layer[blocks] = sent
        return set(moves.sends), set(moves.loads)

    def _nothing(self, *arguments, **keywords):
        """All is moved in `get_finished`."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
