"""Times contenders in turn within each round, so that a busy moment hits them all alike."""

import gc
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median, in nanoseconds."""
    samples: dict[str, list[int]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()  # each is timed on caches that it warmed itself
            gc.disable()
            start = time.perf_counter_ns()
            run()
            samples[name].append(time.perf_counter_ns() - start)
            gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    facts = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = re.search(r"cpu family\s*: (\d+).*?model name\s*: ([^\n]+)", facts, re.DOTALL)
    cpu = f"{found[2]} (family {found[1]})" if found else platform.machine()
    return f"{cpu}, Python {platform.python_version()}"
