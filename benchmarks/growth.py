"""Times the growth cases at two sizes. Usage: PYTHONPATH=tests growth.py OUT.jsonl"""

import sys
from collections.abc import Iterator

from results import Growth, grow, save

from core.growth_cases import LIMITED, STEPS, TRACKED, WHOLE, or_refused


def results() -> Iterator[Growth]:
    for name, make in WHOLE.items():
        yield grow(name, make, (300, 3_000), seconds=0.5)
    for name, make in LIMITED.items():
        refused = f"{name}, refused at both sizes"
        yield grow(refused, lambda n, make=make: or_refused(make(n)), (1_000, 10_000), seconds=0.5)
    for name, make in TRACKED.items():
        yield grow(f"a tracker's step: {name}", make, (1_000, 10_000), STEPS, seconds=0.5)


if __name__ == "__main__":
    save(results(), sys.argv[1])
