"""Chooses how tokens are packed and hashed. Every choice gives the same bytes."""

import os
import warnings

from keyengine.errors import unknown_name

try:
    from keyengine import _native as native
except ImportError:
    native = None  # type: ignore[assignment]

_FUNCTIONS = {
    *("kernels", "chain", "chunks", "digest_rows", "row_keys", "tuple_step", "tuple_chain"),
    *("pack_buffer", "pack_ints", "pack_json", "find_tokens"),
    *("last_words", "repeat_each", "spell", "split"),
    *("file_facts", "link_versions"),
}
# An editable install keeps its build when the source is updated.
if native and not _FUNCTIONS.issubset(dir(native)):
    warnings.warn(
        f"{native.__file__} was built from older source; using pure Python, which gives the same "
        "keys more slowly. Reinstall keyengine to build it again",
        RuntimeWarning,
        stacklevel=1,
    )
    native = None  # type: ignore[assignment]

_DESCRIPTIONS = {
    "avx512+sha-ni+overlap": "C extension, SHA-256 in 16 AVX-512 lanes, overlapped with SHA-NI",
    "avx512+sha-ni": "C extension, SHA-256 in 16 AVX-512 lanes, chained with SHA-NI",
    "avx512": "C extension, SHA-256 in 16 AVX-512 lanes",
    "sha-ni": "C extension, SHA-256 with interleaved SHA-NI",
    "arm-sha2": "C extension, SHA-256 with Arm's SHA-2 instructions",
    "hashlib": "C extension packs tokens, hashlib hashes them",
    "python": "pure Python, no C extension",
}

AVAILABLE: tuple[str, ...] = (*native.kernels(), "hashlib", "python") if native else ("python",)


def _choose() -> str:
    wanted = os.environ.get("KEYENGINE_KERNEL") or AVAILABLE[0]
    if wanted in AVAILABLE:
        return wanted
    # Only speed is at stake, which is no reason to stop a server from starting.
    problem = unknown_name("KEYENGINE_KERNEL", wanted, AVAILABLE)
    warnings.warn(f"{problem}; using {AVAILABLE[0]}", RuntimeWarning, stacklevel=1)
    return AVAILABLE[0]


ACTIVE = _choose()
PACKS_IN_C = ACTIVE != "python"
SHA256_INDEX = None if ACTIVE in ("hashlib", "python") else AVAILABLE.index(ACTIVE)

__all__ = ["ACTIVE", "AVAILABLE", "PACKS_IN_C", "SHA256_INDEX", "describe", "native"]


def describe() -> str:
    return f"{ACTIVE}: {_DESCRIPTIONS[ACTIVE]}"
