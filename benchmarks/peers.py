"""Races keyengine against real peers, and saves a result for each workload.

The peers cannot share an environment: run `peers.py engines OUT` in one and `peers.py sglang OUT`
in the other. Ours is timed from building the Request; a peer is handed its own kind of input.
"""

import hashlib
import itertools
import random
import sys
from array import array
from collections.abc import Iterator
from importlib.metadata import version
from types import SimpleNamespace

from results import Row, compare, save
from timing import Work

from keyengine import KeyEngine, LoRA, Media, Request
from keyengine.producers import placeholder_substitution

PROMPT = random.Random(0).choices(range(150_000), k=131_072)
SHORT = PROMPT[:2048]
IMAGES = [SimpleNamespace(offset=2048 * at, length=1536) for at in range(64)]
# Far more than LMCache or keyengine remembers, so each is new again when its turn comes.
IDENTIFIERS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(4096)]
NEW_IMAGES = itertools.cycle(IDENTIFIERS[at : at + 64] for at in range(0, len(IDENTIFIERS), 64))

CHUNK_256 = KeyEngine({"model": "m", "kv_dtype": "bfloat16"})
CHUNK_16 = CHUNK_256.derive(chunk_size=16)


def digests_of(tokens: object, engine: KeyEngine = CHUNK_256) -> Work:
    return lambda: engine.keys(Request(tokens)).digests


def lmcache() -> Iterator[Row]:
    import torch
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
    from lmcache.integration.vllm.utils import apply_mm_hashes_to_token_ids
    from lmcache.v1.multiprocess.token_hasher import TokenHasher

    torch.set_num_threads(1)
    name = f"LMCache {version('lmcache').partition('.post')[0]}"
    database = ChunkedTokenDatabase(LMCacheEngineConfig.from_defaults(chunk_size=256))
    mp_hasher = TokenHasher(256, "blake3")
    identifiers = itertools.cycle(IDENTIFIERS)
    salts = itertools.cycle(IDENTIFIERS[:100])

    def builtin(tokens: list[int]) -> object:
        return list(database.process_tokens(tokens, make_key=False))

    def with_identity() -> object:
        image = Media(next(identifiers), 300, 576)
        lora = LoRA("sql", digest=IDENTIFIERS[0])
        return CHUNK_256.keys(Request(SHORT, mm=[image], lora=lora, cache_salt=next(salts))).digests

    def with_images() -> object:
        pairs = zip(next(NEW_IMAGES), IMAGES, strict=True)
        media = [Media(identifier, at.offset, at.length) for identifier, at in pairs]
        return CHUNK_256.keys(Request(PROMPT, mm=media)).digests

    def substitute_and_hash() -> object:
        tokens = apply_mm_hashes_to_token_ids(torch.tensor(PROMPT), next(NEW_IMAGES), IMAGES)
        return builtin(tokens.tolist())

    yield compare(
        "list of 2,048 with a salt, a LoRA and an image",
        with_identity,
        {f"{name} builtin, bare tokens": lambda: builtin(SHORT)},
        goal=1.5,
        note="Each call builds its `Media` and `LoRA`. The image is new, and 100 salts take turns.",
    )
    for tokens, goal in ((SHORT, 3), (PROMPT, 6)):
        peers = {
            f"{name} builtin": lambda tokens=tokens: builtin(tokens),
            f"{name} MP BLAKE3": lambda tokens=tokens: mp_hasher.compute_chunk_hashes(tokens),
        }
        yield compare(f"list of {len(tokens):,}", digests_of(tokens), peers, goal)
    yield compare(
        "list with 64 new images",
        with_images,
        {f"{name} substitution": substitute_and_hash},
        goal=150,
        note="Images are 1,536 tokens. LMCache takes the steps of its vLLM connector: a tensor, "
        "the substitution, a list again, and the builtin hash.",
    )
    tensor = torch.tensor(PROMPT)
    drop_in = placeholder_substitution.apply_mm_hashes_to_token_ids
    yield compare(
        "substitution alone, 64 new images",
        lambda: drop_in(tensor, next(NEW_IMAGES), IMAGES),
        {name: lambda: apply_mm_hashes_to_token_ids(tensor, next(NEW_IMAGES), IMAGES)},
        goal=3,
    )


def vllm() -> Iterator[Row]:
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request as VllmRequest

    init_none_hash(sha256)
    hasher = get_request_block_hasher(16, sha256)
    theirs = VllmRequest("r", PROMPT, SamplingParams(max_tokens=1), None)
    assert len(hasher(theirs)) == len(PROMPT) // 16
    yield compare(
        "buffer, chunk 16",
        digests_of(array("i", PROMPT), CHUNK_16),
        {f"vLLM {version('vllm')}": lambda: hasher(theirs)},
        goal=25,
        note="vLLM hashes its request's list with SHA-256, and returns a list of digests. Each key "
        "waits for the one before, so the latency of two blocks of SHA-256 bounds keyengine here.",
        seconds=3,
    )


def embeddings() -> Iterator[Row]:
    import torch

    rows = torch.randn(2048, 4096, generator=torch.manual_seed(0)).bfloat16()
    same_bytes = rows.view(torch.uint8).numpy()
    tokens = [0] * len(rows)
    yield compare(
        "2,048 rows of prompt embeddings",
        lambda: CHUNK_256.keys(Request(tokens, prompt_embeds=rows)).digests,
        {"hashlib": lambda: hashlib.sha256(same_bytes).digest()},
        goal=2,
        note="A row is 4,096 numbers in bfloat16. hashlib makes one SHA-256 of the whole tensor.",
    )


def dynamo() -> Iterator[Row]:
    from dynamo._core import compute_block_hash_for_seq

    name = f"Dynamo {version('ai-dynamo-runtime')}"
    for tokens, engine in ((SHORT, CHUNK_16), (PROMPT, CHUNK_256)):
        size = engine.config.chunk_size
        assert len(compute_block_hash_for_seq(tokens, size)) == len(tokens) // size
        yield compare(
            f"list of {len(tokens):,}, chunk {size}, as 64-bit integers",
            lambda tokens=tokens, engine=engine: engine.keys(Request(tokens)).event_hashes(),
            {name: lambda tokens=tokens, size=size: compute_block_hash_for_seq(tokens, size)},
            note="Dynamo's block hash is 64 bits and not cryptographic. It serves to route "
            "requests, where a collision costs a miss.",
        )


def itself() -> Iterator[Row]:
    for engine in (CHUNK_256, CHUNK_16):
        with_xxh3 = engine.derive(hash="xxh3_128", trusted_clients=True)
        yield compare(
            f"list, chunk {engine.config.chunk_size}, by the default hash",
            digests_of(PROMPT, engine),
            {"keyengine with `xxh3_128`": digests_of(PROMPT, with_xxh3)},
            note="Only SHA-256 has C kernels, so `xxh3_128` is not the fast choice.",
        )
    yield compare(
        "control",
        digests_of(PROMPT),
        {"keyengine": digests_of(PROMPT)},
        note="The same work on both sides: what is not 1.0x is the benchmark's own error.",
    )


def sglang() -> Iterator[Row]:
    from sglang.srt.mem_cache.utils import get_hash_str

    def against(kind: str, typecode: str, engine: KeyEngine, goal: float) -> Row:
        buffer = array(typecode, PROMPT)
        size = engine.config.chunk_size
        assert len(get_hash_str(buffer, page_size=size)) == len(PROMPT) // size
        return compare(
            f"{kind} buffer, chunk {size}, keys as text",
            lambda: engine.keys(Request(buffer)).texts(),
            {f"SGLang {version('sglang')}": lambda: get_hash_str(buffer, page_size=size)},
            goal,
            note="SGLang returns a list of hex texts, so keyengine is timed to `texts()`.",
        )

    yield against("32-bit", "I", CHUNK_256, goal=2)
    yield against("64-bit", "q", CHUNK_256, goal=2)
    yield against("32-bit", "I", CHUNK_16, goal=1)


SUITES = {"engines": (lmcache, vllm, embeddings, dynamo, itself), "sglang": (sglang,)}

if __name__ == "__main__":
    save((row for peer in SUITES[sys.argv[1]] for row in peer()), sys.argv[2])
