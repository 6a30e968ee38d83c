"""Audits the Mooncake trace under synthetic identities, and a log of a million requests.

The trace's counts are worked out a second time, from its block ids alone, and must agree.
The released audit is the peer, so this needs the git history.
Usage: audit.py OUT.md TRACE
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from timing import machine, run_keyengine

BLOCK = 512
CHECKOUT = Path(__file__).resolve().parent.parent
RELEASE = "d4f3b03"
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


def synthetic(count: int) -> Iterator[Record]:
    """Each request shares its first chunk of 16 with many, and has three of its own."""
    for number in range(count):
        tokens = [number % 100] * 16 + [number] * 48
        yield {"request_id": f"r{number}", "tokens": tokens, "lora": [None, "a", "b"][number % 3]}


class Run(NamedTuple):
    report: Record
    cpu_seconds: float
    megabytes: float


def audit(records: Iterable[Record], chunk_size: int, *trees: Path) -> list[Run]:
    """One run on the source in each of `trees`."""
    runs = []
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines(json.dumps(record) + "\n" for record in records)
        log.flush()
        arguments = ["audit", log.name, "--chunk-size", chunk_size, "--deployed", 2]
        for tree in trees:
            before = os.times()
            with contextlib.chdir(tree):
                report, _, megabytes = run_keyengine(*arguments)
            after = os.times()
            seconds = after.children_user - before.children_user
            seconds += after.children_system - before.children_system
            runs.append(Run(report, seconds, megabytes))
    return runs


def unpack_release(folder: Path) -> None:
    """With this checkout's C extension, whose hashing is the release's."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "keyengine"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for extension in CHECKOUT.glob("keyengine/_native*.so"):
        shutil.copy(extension, folder / "keyengine")


def speed_row(name: str, ours: Run, released: Run | None = None) -> str:
    cells = [name, f"{ours.report['requests']:,}", f"{ours.cpu_seconds:.1f} s"]
    cells.append(f"{ours.megabytes:.0f} MB")
    if released is None:
        return f"| {' | '.join(cells)} | not run | |"
    assert released.report.items() <= ours.report.items()
    ratio = released.cpu_seconds / ours.cpu_seconds
    return f"| {' | '.join(cells)} | {released.cpu_seconds:.1f} s | {ratio:.1f}x |"


def main(out: Path, trace: Path) -> None:
    records = list(with_identities(trace))
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder)
        unpack_release(release)
        traced = audit(records, BLOCK, CHECKOUT, release)
        spilled = audit(synthetic(300_000), 16, CHECKOUT, release)
    result = traced[0].report
    _, old, new = result["schemas"]
    assert (old["hits"], old["wrong_hits"], new["hits"]) == expected(records)
    [plain] = audit(map(json.loads, trace.read_text().splitlines()), BLOCK, CHECKOUT)
    million = audit(synthetic(1_000_000), 16, CHECKOUT)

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
{day_one("none", plain.report)}
{day_one("synthetic", result)}

## Speed

The peer is the audit of release {RELEASE}, in the same run, and the script checks that both give
the same report. Times are the CPU time of the whole command, which uses one core. A synthetic
request has four chunks of 16 tokens, three of them its own, one of two LoRAs or none, and no media.
Both synthetic logs spill to disk. The goal for memory is under 1 GB.

| log | requests | time | peak memory | the release | times as fast |
|---|---:|---:|---:|---:|---:|
{speed_row("the trace, with identities", *traced)}
{speed_row("synthetic", *spilled)}
{speed_row("synthetic", *million)}
""")
    print(out.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
