"""vLLM's offloading connector with its real file tier. Only the GPU's copies are made here."""

import time

import numpy
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from engines.lmcache import releases
from engines.lmcache.rig import Engine
from engines.vllm.keyed.harness import settings

OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": None}
MEMORY = {"cpu_bytes_to_use": 1 << 20}


def with_files(folder):
    tier = {"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}
    return MEMORY | {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}


class FileTierEngine(Engine):
    def __init__(self, folder, is_keyed=True, *, options=None, **how):
        options = with_files(folder) | (options or {})
        super().__init__(None, options, transfer=OFFLOADING, **settings(is_keyed, **how))
        manager = self.connector.connector_scheduler.manager
        self._memory = numpy.asarray(manager.primary_tier.get_kv_memoryview()).view(numpy.uint8)

    def drain(self, until=None):
        """Also until the files are written."""
        super().drain(until)
        deadline = time.monotonic() + 30
        while until is None and self.connector.has_pending_push_work():
            assert time.monotonic() < deadline, "the file tier is stuck"
            self.step()

    def __exit__(self, *_):
        self._memory = None
        self.scheduler.shutdown()

    def _report(self, plan, outputs, sampled):
        jobs = plan.kv_connector_metadata
        for job in jobs.store_jobs.values():
            for block, row in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                for page, slot in self._pages(block, row):
                    slot[:] = page
        for job in jobs.load_jobs.values():
            for row, block in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                for page, slot in self._pages(block, row):
                    page[:] = slot
        transfers = KVConnectorOutput(
            finished_recving={job.req_id for job in jobs.load_jobs.values()},
            kv_connector_worker_meta=OffloadingWorkerMetadata(
                dict.fromkeys([*jobs.store_jobs, *jobs.load_jobs], 1)
            ),
        )
        output = releases.runner_output(list(plan.num_scheduled_tokens), sampled, transfers)
        super()._report(plan, [output], sampled)

    def _pages(self, block, row):
        """Each layer's bytes of a block, with their place in the tier's memory."""
        for number, layer in enumerate(self._layers):
            page = layer[int(block)].view(torch.uint8).numpy().reshape(-1)
            yield page, self._memory[row, number * page.size : (number + 1) * page.size]
