"""Writes the results of the other benchmarks as a page with a chart.

Usage: keys.py OUT.md RESULTS.jsonl...
"""

import sys
import textwrap
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path

from figures import fastest_peer, growth_table, is_missed, speed_table, speedup, two_digits
from matplotlib import pyplot
from results import Growth, Row, load
from timing import machine

from keyengine import KeyEngine, Request, kernel

METHOD = """\
Each peer is the real package, in keyengine's own process. They take turns in a shuffled order, for
15 rounds or more. A round keeps the best of three tries, in CPU time, and a time is the median of
the rounds. A ratio is the median of the rounds' ratios, and its spread holds four rounds in five.
Another machine gives other ratios.

Unless a row says otherwise, it has 131,072 tokens in chunks of 256, and keyengine is timed from
building the `Request` to the digests. No side builds key objects."""


def bytes_a_token(chunk_size: int) -> float:
    engine = KeyEngine({"model": "m", "kv_dtype": "bfloat16", "chunk_size": chunk_size})
    tokens = [5] * 1_000_000
    tracemalloc.start()
    engine.keys(Request(tokens))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / len(tokens)


def notes(rows: Sequence[Row]) -> Iterator[str]:
    workloads: dict[str, list[str]] = {}
    for row in rows:
        if row.note:
            workloads.setdefault(row.note, []).append(row.workload)
    for note, names in workloads.items():
        item = f"- **{'; '.join(names)}.** {note}"
        yield textwrap.fill(item, 100, subsequent_indent="  ", break_on_hyphens=False)


def draw(rows: Sequence[Row], path: Path) -> None:
    pyplot.rcParams.update({"svg.hashsalt": "keyengine", "svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.42 * len(rows)), layout="constrained")
    for position, row in enumerate(rows):
        ratio = speedup(row)
        color = "#d9822b" if is_missed(row) else "#2f7ec7"
        axes.barh(position, ratio.median - 1, 0.55, left=1, color=color)
        axes.hlines(position, ratio.low, ratio.high, "#222", linewidth=1)
        axes.vlines(row.goal, position - 0.4, position + 0.4, "#222")
        label = f"{two_digits(ratio.median)}x{', missed' if is_missed(row) else ''}"
        axes.text(1.06 * max(ratio.high, row.goal), position, label, va="center")
    labels = [f"{row.workload}\n{fastest_peer(row)}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(0.5, 2 * max(max(speedup(row).high, row.goal) for row in rows))
    axes.set_xlabel("times as fast as the fastest peer; the upright mark is the goal")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )


def main(out: Path, files: list[Path]) -> None:
    results = [result for file in files for result in load(file)]
    rows = [result for result in results if isinstance(result, Row)]
    with_goals = [row for row in rows if row.goal is not None]
    others = [row for row in rows if row.goal is None]
    draw(with_goals, out.with_suffix(".svg"))
    met = sum(not is_missed(row) for row in with_goals)
    lines = [
        "# Speed of keys",
        "",
        f"Written by `make bench` on {machine()}, with the `{kernel.ACTIVE}` kernel.",
        f"It met {met} of {len(with_goals)} goals.",
        "",
        f"![Speed over the fastest peer]({out.stem}.svg)",
        "",
        METHOD,
        "",
        "## Goals",
        "",
        *speed_table(with_goals),
        "",
        *notes(with_goals),
        "",
        "## Other comparisons",
        "",
        *speed_table(others),
        "",
        *notes(others),
        "",
        "## Growth",
        "",
        *growth_table([result for result in results if isinstance(result, Growth)]),
        "",
        f"Keying a million tokens takes {bytes_a_token(256):.1f} bytes a token of extra memory at "
        f"chunk size 256, and {bytes_a_token(16):.1f} at 16 (the peak, by `tracemalloc`).",
    ]
    out.write_text("\n".join(lines) + "\n")
    print(out.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(Path, sys.argv[2:])))
