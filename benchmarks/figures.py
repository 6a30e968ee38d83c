"""Turns rounds of timings into figures with a spread, and no more digits than it supports.

Usage: figures.py RESULTS.jsonl...   prints the tables.
"""

import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from results import Growth, Row, load

_UNITS = {"s": 1e9, "ms": 1e6, "µs": 1e3, "ns": 1}


class Spread(NamedTuple):
    """The median of the rounds, and the range that holds four in five of them."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
        return cls(statistics.median(samples), low, high)

    @classmethod
    def of_ratios(cls, above: Sequence[float], below: Sequence[float]) -> Self:
        """Both sides of a round ran within the same moment, so the ratio is taken by round."""
        return cls.of([upper / lower for upper, lower in zip(above, below, strict=True)])


def two_digits(number: float) -> str:
    """Runs differ by a few percent, so a third digit would be noise."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.{max(1 - math.floor(math.log10(rounded)), 0)}f}"


def duration(samples: Sequence[float]) -> str:
    nanoseconds = statistics.median(samples)
    unit = next((unit for unit, size in _UNITS.items() if nanoseconds >= size), "ns")
    return f"{two_digits(nanoseconds / _UNITS[unit])} {unit}"


def fastest_peer(row: Row) -> str:
    return min(row.peers, key=lambda peer: statistics.median(row.peers[peer]))


def speedup(row: Row) -> Spread:
    return Spread.of_ratios(row.peers[fastest_peer(row)], row.ours)


def is_missed(row: Row) -> bool:
    return row.goal is not None and speedup(row).median < row.goal


def verdict(row: Row) -> str:
    if row.goal is None:
        return "-"
    ratio = speedup(row)
    if is_missed(row):
        # Two digits can round a miss up to its goal.
        return f"{row.goal:g}x, **missed** by {math.ceil(100 * (1 - ratio.median / row.goal))}%"
    return f"{row.goal:g}x, {'met' if ratio.low >= row.goal else 'met within the spread'}"


def _ratio_cells(ratio: Spread) -> str:
    return f"**{two_digits(ratio.median)}x** | {two_digits(ratio.low)} to {two_digits(ratio.high)}"


def speed_table(rows: Sequence[Row]) -> list[str]:
    lines = [
        "| workload | peers | keyengine | over the fastest | spread | goal |",
        "|---|---|---:|---:|---:|---|",
    ]
    for row in rows:
        peers = "; ".join(f"{peer}: {duration(times)}" for peer, times in row.peers.items())
        lines.append(
            f"| {row.workload} | {peers} | {duration(row.ours)} | {_ratio_cells(speedup(row))} "
            f"| {verdict(row)} |"
        )
    return lines


def growth_table(cases: Sequence[Growth]) -> list[str]:
    lines = ["| work | small | large | ratio | spread |", "|---|---|---|---:|---:|"]
    for case in cases:
        small, large = case.sizes
        lines.append(
            f"| {case.work} | {duration(case.small)} at {small:,} "
            f"| {duration(case.large)} at {large:,} "
            f"| {_ratio_cells(Spread.of_ratios(case.large, case.small))} |"
        )
    return lines


if __name__ == "__main__":
    results = [result for name in sys.argv[1:] for result in load(Path(name))]
    print(*speed_table([each for each in results if isinstance(each, Row)]), "", sep="\n")
    print(*growth_table([each for each in results if isinstance(each, Growth)]), sep="\n")
