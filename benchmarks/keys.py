"""Measures how cost grows, and writes that and the peers' results as a page with a chart.

Usage: keys.py OUT.md RESULTS.jsonl...
"""

import json
import sys
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import pyplot
from timing import machine, race

from keyengine import KeyEngine, Media, Request, kernel

ENGINE = KeyEngine({"model": "m", "kv_dtype": "bfloat16"})


def growth() -> Iterator[str]:
    steps = 256  # one chunk, so both trackers hash as often

    def decode(count: int) -> Any:
        tracker = ENGINE.track(Request(range(count)))

        def run() -> None:
            for _ in range(steps):
                tracker.extend([17])

        return run

    def with_tokens(count: int) -> Any:
        tokens = list(range(count))
        return lambda: ENGINE.keys(Request(tokens)).digests

    def with_media(count: int) -> Any:
        media = [Media(f"{n:064x}", n, 1) for n in range(count)]
        tokens = [9] * count
        return lambda: ENGINE.keys(Request(tokens, mm=media)).digests

    for what, make, sizes, calls, rounds in (
        ("extend a tracker by one token", decode, (1_000, 1_000_000), steps, 9),
        ("key a list of tokens", with_tokens, (100_000, 1_000_000), 1, 30),
        ("key media items", with_media, (6_000, 60_000), 1, 10),
    ):
        small, large = map(median, race({str(n): make(n) for n in sizes}, rounds / 10).values())
        yield (
            f"| {what} | {small / calls / 1e3:,.1f} µs at {sizes[0]:,} "
            f"| {large / calls / 1e3:,.1f} µs at {sizes[1]:,} | {large / small:.1f}x |"
        )


def bytes_a_token(chunk_size: int) -> float:
    engine, tokens = ENGINE.derive(chunk_size=chunk_size), [5] * 1_000_000
    tracemalloc.start()
    engine.keys(Request(tokens))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / len(tokens)


def ratio(row: dict[str, Any], ours: str = "ours") -> float:
    return min(row["peers"].values()) / row[ours]


def table_row(row: dict[str, Any]) -> str:
    peers = ", ".join(f"{name} {time:.1f}" for name, time in row["peers"].items())
    as_text = (
        f"{row['ours_text']:.1f} ({ratio(row, 'ours_text'):.1f}x)" if row["ours_text"] else "-"
    )
    verdict = "met" if ratio(row) >= row["goal"] else "**missed**"
    return (
        f"| {row['workload']} | {peers} | {row['ours']:.1f} | **{ratio(row):.2f}x** "
        f"| {row['goal']}x, {verdict} | {as_text} |"
    )


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    pyplot.rcParams["svg.hashsalt"] = "keyengine"
    figure, axes = pyplot.subplots(figsize=(8, 4.6), layout="constrained")
    labels = [f"{row['workload']}\n{min(row['peers'], key=row['peers'].get)}" for row in rows]
    axes.barh(labels, [ratio(row) - 1 for row in rows], 0.55, left=1, color="#2f7ec7")
    for position, row in enumerate(rows):
        axes.text(1.06 * max(ratio(row), row["goal"]), position, f"{ratio(row):.1f}x", va="center")
    axes.scatter(
        [row["goal"] for row in rows], labels, 260, "#222", marker="|", zorder=3, label="goal"
    )
    axes.set(xscale="log", xlim=(0.8, 200), xlabel="times as fast as the fastest peer (log scale)")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )


def main(out: Path, results: list[Path]) -> None:
    rows = [json.loads(line) for file in results for line in file.read_text().splitlines()]
    draw(rows, out.with_suffix(".svg"))
    lines = [
        "# Speed of keys",
        "",
        f"Written by `make bench` on {machine()}, with the `{kernel.ACTIVE}` kernel.",
        "",
        f"![Speed over the fastest peer]({out.stem}.svg)",
        "",
        "Times are medians in nanoseconds a token, on 131,072 tokens unless stated. Each peer is",
        "the real package, in keyengine's own process, and they take turns within each round.",
        "keyengine is timed from building the `Request` to the digests. Images are 1,536 tokens.",
        "",
        "| workload | peers | keyengine | over the fastest | goal | with every key as text |",
        "|---|---|---:|---:|---|---:|",
        *map(table_row, rows),
        "",
        "LMCache and vLLM are timed to their hashes and build no key objects. SGLang returns hex",
        "text, so the last column is the like-for-like one there; it takes uint32, not int32.",
        "",
        "## Growth",
        "",
        "| work | small | large | ratio |",
        "|---|---|---|---:|",
        *growth(),
        "",
        f"Keying a million tokens takes {bytes_a_token(256):.1f} bytes a token of extra memory at "
        f"chunk size 256, and {bytes_a_token(16):.1f} at 16 (the peak, by `tracemalloc`).",
    ]
    out.write_text("\n".join(lines) + "\n")
    print(out.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(Path, sys.argv[2:])))
