"""The inputs of docs/vectors/schema2.json. Run this file to add the outputs of new cases."""

import json
from pathlib import Path

from keyengine.schema import reference

VECTORS = Path(__file__).resolve().parents[2] / "docs/vectors/schema2.json"
SEPARATED = [1, 2, 9, 9, 3, 4, 5, 9, 9, 9, 9, 1, 2, 9, 9, 9, 6]


def media(*items):
    return [dict(zip(("identifier", "offset", "length"), item, strict=True)) for item in items]


def cases():
    # Around a chunk, SHA-256's padding boundary (14 tokens), its block, and 16 lanes.
    for size, chunks in ((1, 3), (13, 2), (14, 2), (16, 17), (256, 1)):
        for count in (size * chunks - 1, size * chunks, size * chunks + 1):
            config = {"chunk_size": size, "partial_chunks": True}
            yield f"{count} tokens in chunks of {size}", config, {"token_count": count}
    twelve = {"token_count": 12}
    everything = twelve | {
        "mm": media(("图像", 5, 9), ("b", 1, 2)),
        "lora": {"name": "sql", "digest": "ab12", "start": 6},
        "cache_salt": "acme/é",
        "tags": {"team": "a", "n": 7, "ratio": 0.5, "on": True},
    }
    yield "no tokens", {}, {"tokens": []}
    yield "tail dropped", {}, {"token_count": 7}
    yield "extreme ids", {}, {"tokens": [0, 2**32 - 1, 2**31, 255]}
    yield "one image", {}, twelve | {"mm": media(("a", 5, 4))}
    yield "one item twice", {}, twelve | {"mm": media(("a", 4, 4), ("a", 4, 4))}
    yield "overlapping media", {}, twelve | {"mm": media(("v", 1, 9), ("a", 3, 2))}
    late = {"token_count": 6, "mm": media(("in", 5, 9), ("out", 6, 1))}
    yield "media after a partial tail", {"partial_chunks": True}, late
    yield "adapter by name", {}, twelve | {"lora": {"name": "sql"}}
    yield "empty salt", {}, twelve | {"cache_salt": ""}
    yield "everything", {}, everything
    yield "xxh3_128", {"hash": "xxh3_128", "trusted_clients": True}, everything
    yield (
        "lookahead 1",
        {"lookahead": 1, "partial_chunks": True},
        twelve | {"mm": media(("a", 4, 2))},
    )
    yield "lookahead past a chunk", {"lookahead": 6}, everything | {"token_count": 15}
    rows = [["float32", 1, "0000803f"], None, None, None, None, ["float32", 1, "000000c0"]]
    yield "embeddings", {}, twelve | {"embed_rows": rows}
    table = {"rope": {"factor": 4.0, "type": "yarn"}, "weights": -1, "z": [True, "x"], "aa": 1}
    yield "namespace", {"revision": "3f1a", "namespace": table}, twelve
    yield "shard", {"world_size": 8, "worker_id": 3, "layout": {"order": "NHD"}}, twelve
    yield "mla", {"world_size": 8, "worker_id": 3, "mla": True}, twelve
    segments = {"separator": [9, 9]}
    yield "segments", segments, {"tokens": SEPARATED}
    with_identity = {k: v for k, v in everything.items() if k != "token_count"}
    yield "segments with identity", segments, with_identity | {"tokens": SEPARATED}
    yield "segments with lookahead", segments | {"lookahead": 1}, {"tokens": SEPARATED}
    plugin = [["steering", {"layer": 3, "none": None}, 0, None], ["steering", [-1.5], 9, 11]]
    yield "plugin", {}, twelve | {"plugin_keys": plugin}
    numbers = {"int": 0, "float": 0.0, "negative": -0.0, "null": None}
    yield "kinds of zero, empty revision", {"revision": "", "namespace": numbers}, twelve


def expand(request):
    """A vector's request, with its tokens and its rows' bytes."""
    counted = [i * 2654435761 % 2**32 for i in range(request.get("token_count", 0))]
    rows = [row and (*row[:2], bytes.fromhex(row[2])) for row in request.get("embed_rows", [])]
    fields = {name: value for name, value in request.items() if name != "token_count"}
    return fields | {"tokens": request.get("tokens", counted), "embed_rows": rows}


def computed():
    for name, settings, request in cases():
        config = {"model": "org/vlm", "kv_dtype": "bfloat16", "chunk_size": 4} | settings
        record = expand(request)
        plugin_keys = record.pop("plugin_keys", ())
        keys = reference.keys(config, record, plugin_keys)
        yield {"name": name, "config": config, "request": request, "keys": list(map(list, keys))}


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in computed())
    VECTORS.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
