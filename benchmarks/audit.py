"""Audits the Mooncake trace under synthetic identities, and a log of a million requests.

The trace's counts are worked out a second time, from its block ids alone, and must agree.
Usage: audit.py OUT.md TRACE
"""

import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from timing import machine, run_keyengine

BLOCK = 512
Record = dict[str, Any]


def with_identities(trace: Path) -> Iterator[Record]:
    """A conversation, known by its second block, keeps its tenant, adapter and image."""
    for line in trace.read_text().splitlines():
        record = json.loads(line)
        rng = random.Random(record["hash_ids"][:2][-1])
        image = {"identifier": f"{rng.getrandbits(256):064x}", "offset": BLOCK, "length": 64}
        yield record | {
            "cache_salt": rng.choice([None, None, "acme", "globex"]),
            "lora": rng.choice([None, None, None, "sql", "chat"]),
            "mm": [image] if rng.random() < 0.2 else [],
        }


def expected(records: list[Record]) -> tuple[int, int, int]:
    """Schema 1's hits and wrong hits, and schema 2's hits. A block id stands for its prefix."""
    legacy: dict[int, object] = {}  # whose KV the block holds; None if it is nobody's
    current, counts = set(), Counter[str]()
    for record in records:
        who, is_sound = (record["cache_salt"], record["lora"]), True
        for block in record["hash_ids"][: record["input_length"] // BLOCK]:
            if block in legacy:
                counts["old"] += 1
                counts["wrong"] += legacy[block] != who
                is_sound &= legacy[block] == who
            else:
                legacy[block] = who if is_sound else None
            counts["new"] += (block, who) in current
            current.add((block, who))
    return counts["old"], counts["wrong"], counts["new"]


def million() -> Iterator[Record]:
    """Each request shares its first chunk of 16 with many, and has three of its own."""
    for number in range(1_000_000):
        tokens = [number % 100] * 16 + [number] * 48
        yield {"request_id": f"r{number}", "tokens": tokens, "lora": [None, "a", "b"][number % 3]}


def audit(records: Iterable[Record], chunk_size: int) -> tuple[Record, float, float]:
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines(json.dumps(record) + "\n" for record in records)
        log.flush()
        return run_keyengine("audit", log.name, "--chunk-size", chunk_size, "--deployed", 2)


def main(out: Path, trace: Path) -> None:
    records = list(with_identities(trace))
    result, _, _ = audit(records, BLOCK)
    _, old, new = result["schemas"]
    assert (old["hits"], old["wrong_hits"], new["hits"]) == expected(records)
    plain, _, _ = audit(map(json.loads, trace.read_text().splitlines()), BLOCK)
    big, seconds, megabytes = audit(million(), 16)

    def day_one(name: str, audited: Record) -> str:
        day = audited["day_one"]
        rates = [
            f"{day[way] / day['chunks']:.1%}" for way in ("no_switch", "cold", "dual", "rekey")
        ]
        return f"| {name} | {' | '.join(rates)} |"

    by_schema = "\n".join(
        f"| {each['schema']} | {each['hits']:,} | {each['wrong_hits']:,} |"
        for each in result["schemas"]
    )
    out.write_text(f"""# Audit figures

Written by `make bench-audit TRACE=...` on {machine()}.

The trace is the conversation trace that the Mooncake authors published (kvcache-ai/Mooncake,
Apache-2.0): {result["requests"]:,} requests and {result["chunks"]:,} chunks of {BLOCK}.

It holds no identities, so these are **synthetic**: half of the conversations get one of two salts,
two in five one of two adapters, and one in five an image. They show the mechanism, not any real
fleet's rate. The conversations share their first chunk, so one wrong hit there spoils all that
follows. The script works out the hits of schemas 1 and 2 again from the block ids, and they agree.

| schema (in-process) | hits | wrong hits |
|---|---:|---:|
{by_schema}

Right hits in the second half of the trace, after a switch at its middle:

| identities | no switch | cold switch | `dual` | re-key |
|---|---:|---:|---:|---:|
{day_one("none", plain)}
{day_one("synthetic", result)}

A synthetic log of {big["requests"]:,} requests and {big["chunks"]:,} chunks, three in four of them
distinct, takes {seconds:.0f} s and a peak of {megabytes:.0f} MB. The goal is under 1 GB.
""")
    print(out.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
