"""The same vLLM requests through keyengine's adapter, which passes, and through stock LMCache."""

from functools import cache, partial

import pytest
import torch
from lmcache.inprocess.integration.vllm.vllm_v1_adapter import ReqMeta, RequestTracker
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestTracker
from lmcache.v1.multiprocess.token_hasher import TokenHasher
from vllm.v1.core.sched.output import NewRequestData

from adapters.conformance import CHUNK, ENGINE, check
from engines.vllm.builders import build_request, lora_request, write_adapter
from keyengine.adapters.vllm import to_request
from keyengine.testing import ConformanceError, embedding_rows

CONFIG = LMCacheEngineConfig.from_defaults(chunk_size=CHUNK)


def vllm_request(folder, request):
    more = {}
    if lora := request.lora:
        files = folder / f"{lora.name}-{lora.digest}"
        more["lora"] = lora_request(lora.name, write_adapter(files, lora.digest))
    if request.prompt_embeds:
        rows, mask = embedding_rows(request)
        more |= {"embeds": torch.tensor(rows), "is_token_ids": mask}
    return build_request(request, **more)


def through_keyengine(folder, request):
    return ENGINE.keys(to_request(vllm_request(folder, request)))


@cache
def stock_database():
    metadata = LMCacheMetadata("m", 1, 1, 0, 0, torch.bfloat16, (1, 2, CHUNK, 1, 1))
    return ChunkedTokenDatabase(CONFIG, metadata)


def through_stock_in_process(folder, request):
    count = len(request.tokens)
    built = vllm_request(folder, request)
    new = NewRequestData.from_request(built, (list(range(count)),), built.all_token_ids)
    new.prompt_token_ids = list(built.all_token_ids)  # LMCache 0.5.7 expects an older vLLM's list
    tracker = RequestTracker.from_new_request(CONFIG, new, count, 0, False)
    meta = ReqMeta.from_request_tracker(tracker, 1, CHUNK)
    chunks = stock_database().process_tokens(meta.token_ids, request_configs=meta.request_configs)
    return [key.to_string() for _, _, key in chunks]


def through_stock_mp(folder, request):
    tracker = LMCacheMPRequestTracker(vllm_request(folder, request))
    hashes = TokenHasher(CHUNK).compute_chunk_hashes(tracker.get_token_ids())
    return [(chunk_hash, tracker.cache_salt) for chunk_hash in hashes]


def test_the_vllm_adapter_conforms(tmp_path):
    check(partial(through_keyengine, tmp_path), "lora.start")  # vLLM has no activated adapters


@pytest.mark.parametrize(
    ("keys_of", "field"), [(through_stock_in_process, "cache_salt"), (through_stock_mp, "tags")]
)
def test_stock_lmcache_fails_on_the_fields_that_it_drops(keys_of, field, tmp_path):
    with pytest.raises(ConformanceError) as caught:
        check(partial(keys_of, tmp_path), "lora.start")
    on_both_paths = {"lora.name", "lora.digest", "mm.length", "mm.overlap"}
    assert caught.value.dropped == {
        field,
        *on_both_paths,
        "prompt_embeds.rows",
        "prompt_embeds.mask",
    }
