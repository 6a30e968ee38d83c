"""Races keyengine against real peers and writes one JSON line for each workload.

The peers cannot share an environment: run `peers.py lmcache-vllm OUT` in one and
`peers.py sglang OUT` in the other. Ours is timed from building the Request; a peer is handed its
own kind of input.
"""

import itertools
import json
import random
import sys
from array import array
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from timing import race

from keyengine import KeyEngine, Media, Request, kernel
from keyengine.producers import placeholder_substitution

TOKENS = 131_072
IMAGES, IMAGE_TOKENS = 64, 1536
PROMPT = random.Random(0).choices(range(150_000), k=TOKENS)
SPANS = [SimpleNamespace(offset=i * TOKENS // IMAGES, length=IMAGE_TOKENS) for i in range(IMAGES)]
_serial = itertools.count()

Row = dict[str, Any]


def new_identifiers() -> list[str]:
    return [f"{next(_serial):064x}" for _ in SPANS]


def measure(
    workload: str,
    request: Callable[[], Request],
    peers: dict[str, Callable[[], object]],
    goal: float,
    chunk_size: int = 256,
) -> Row:
    engine = KeyEngine({"model": "m", "kv_dtype": "bfloat16", "chunk_size": chunk_size})
    ours = {
        "ours": lambda: engine.keys(request()).digests,
        "ours_text": lambda: engine.keys(request()).texts(),
    }
    return row(workload, race(ours | peers), len(request().tokens), goal)


def row(workload: str, nanoseconds: dict[str, list[float]], tokens: int, goal: float) -> Row:
    times = {name: median(each) / tokens for name, each in nanoseconds.items()}
    ours = {"ours": times.pop("ours"), "ours_text": times.pop("ours_text", None)}
    return {"workload": workload, **ours, "peers": times, "goal": goal}


def lmcache_and_vllm() -> Iterator[Row]:
    import torch
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
    from lmcache.integration.vllm.utils import apply_mm_hashes_to_token_ids
    from lmcache.v1.multiprocess.token_hasher import TokenHasher

    torch.set_num_threads(1)
    lmcache = f"LMCache {version('lmcache').partition('.post')[0]}"
    database = ChunkedTokenDatabase(LMCacheEngineConfig.from_defaults(chunk_size=256))
    mp_hasher = TokenHasher(256, "blake3")

    def builtin(tokens: list[int]) -> object:
        return list(database.process_tokens(tokens, make_key=False))

    def substitute_and_hash() -> object:
        # The steps that LMCache's vLLM connector takes for a request with media.
        tokens = apply_mm_hashes_to_token_ids(torch.tensor(PROMPT), new_identifiers(), SPANS)
        return builtin(tokens.tolist())

    def with_images() -> Request:
        pairs = zip(new_identifiers(), SPANS, strict=True)
        return Request(PROMPT, mm=[Media(name, at.offset, at.length) for name, at in pairs])

    on_list = {
        f"{lmcache} builtin": lambda: builtin(PROMPT),
        f"{lmcache} MP BLAKE3": lambda: mp_hasher.compute_chunk_hashes(PROMPT),
    }
    yield measure("list, chunk 256", lambda: Request(PROMPT), on_list, 4)
    on_images = {f"{lmcache} substitution": substitute_and_hash}
    yield measure("list with 64 new images", with_images, on_images, 50)
    short = PROMPT[:2048]
    on_short = {f"{lmcache} builtin": lambda: builtin(short)}
    yield measure("list of 2,048 tokens", lambda: Request(short), on_short, 1.5)
    yield vllm_blocks()

    tensor, ours = torch.tensor(PROMPT), placeholder_substitution.apply_mm_hashes_to_token_ids
    drop_in = {
        "ours": lambda: ours(tensor, new_identifiers(), SPANS),
        lmcache: lambda: apply_mm_hashes_to_token_ids(tensor, new_identifiers(), SPANS),
    }
    yield row("substitution alone, 64 new ids", race(drop_in), TOKENS, 3)


def vllm_blocks() -> Row:
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request as VllmRequest

    init_none_hash(sha256)
    hasher = get_request_block_hasher(16, sha256)
    theirs = VllmRequest("r", PROMPT, SamplingParams(max_tokens=1), None)
    assert len(hasher(theirs)) == TOKENS // 16
    buffer = array("i", PROMPT)
    peers = {f"vLLM {version('vllm')}": lambda: hasher(theirs)}
    return measure("int32 buffer, chunk 16", lambda: Request(buffer), peers, 12, 16)


def sglang() -> Iterator[Row]:
    from sglang.srt.mem_cache.utils import get_hash_str

    def against(workload: str, typecode: str, chunk_size: int, goal: float) -> Row:
        buffer = array(typecode, PROMPT)
        assert len(get_hash_str(buffer, page_size=chunk_size)) == TOKENS // chunk_size
        peers = {f"SGLang {version('sglang')}": lambda: get_hash_str(buffer, page_size=chunk_size)}
        return measure(workload, lambda: Request(buffer), peers, goal, chunk_size)

    goal = 1.4 if "avx512" in kernel.ACTIVE else 1
    yield against("32-bit buffer, chunk 256", "I", 256, goal)
    yield against("int64 buffer, chunk 256", "q", 256, goal)
    yield against("32-bit buffer, chunk 16", "I", 16, 1)


if __name__ == "__main__":
    rows = {"lmcache-vllm": lmcache_and_vllm, "sglang": sglang}[sys.argv[1]]()
    Path(sys.argv[2]).write_text("".join(json.dumps(each) + "\n" for each in rows))
