"""The pinned portable namespaces. Each engine's environment reaches them, which ties them all."""

import json

from keyengine import KeyEngine, Request
from support import ROOT

_CASES = json.loads((ROOT / "docs/vectors/portable.json").read_text())
VECTORS = {case["name"]: case for case in _CASES}
LLAMA = VECTORS["llama"]["config_json"]
MODEL = VECTORS["llama"]["settings"]["model"]
COMMIT = VECTORS["llama"]["settings"]["revision"]
CHUNK = VECTORS["llama"]["settings"]["chunk_size"]
TEXT = Request(VECTORS["llama"]["tokens"])


def pinned_engine(name="llama", **changes):
    """What an offline job makes of a vector, with no adapter."""
    case = VECTORS[name]
    return KeyEngine(case["settings"] | {"namespace": case["namespace"]}).derive(**changes)


def digests(keys):
    return [digest.hex() for digest in keys.digest_list()]
