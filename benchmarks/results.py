"""What a benchmark hands to the page of `make bench`: a file with one JSON line for each result."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from timing import Work, race


class Row(msgspec.Struct, tag=True):
    """keyengine against its peers. Each list has the nanoseconds of a call, for each round."""

    workload: str
    ours: list[float]
    peers: dict[str, list[float]]
    goal: float | None = None  # times as fast as the fastest peer
    note: str = ""  # what is timed on each side


class Growth(msgspec.Struct, tag=True):
    """One piece of work at two sizes."""

    work: str
    sizes: tuple[int, int]
    small: list[float]
    large: list[float]


def compare(
    workload: str,
    ours: Work,
    peers: dict[str, Work],
    goal: float | None = None,
    note: str = "",
    seconds: float = 2,
) -> Row:
    samples = race({"ours": ours, **peers}, seconds)
    return Row(workload, samples.pop("ours"), samples, goal, note)


def grow(
    work: str,
    make: Callable[[int], Work],
    sizes: tuple[int, int],
    steps: int = 1,
    seconds: float = 1,
) -> Growth:
    """Time `make(size)` at both sizes. A call that takes several `steps` is reported for one."""
    samples = race({str(size): make(size) for size in sizes}, seconds)
    small, large = ([time / steps for time in times] for times in samples.values())
    return Growth(work, sizes, small, large)


def save(results: Iterable[Row | Growth], path: str | Path) -> None:
    with Path(path).open("wb") as stream:
        for result in results:
            stream.write(msgspec.json.encode(result) + b"\n")
            print("measured:", result.workload if isinstance(result, Row) else result.work)
            sys.stdout.flush()


def load(path: Path) -> list[Row | Growth]:
    return msgspec.json.Decoder(Row | Growth).decode_lines(path.read_bytes())
