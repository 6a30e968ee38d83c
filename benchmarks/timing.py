"""Times contenders in turn within each round, so that a busy moment hits them all alike."""

import gc
import json
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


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


def run_keyengine(*arguments: object) -> tuple[Any, float, float]:
    """A command's JSON report, its seconds and its peak megabytes, start-up included."""
    # A child's peak starts at its parent's, so a small process stands in between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-m", "keyengine", *map(str, arguments), "--json"]
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", measure, *command])
    seconds = time.perf_counter() - started
    report, kibibytes = printed.splitlines()
    return json.loads(report), seconds, int(kibibytes) * 1024 / 1e6


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    facts = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = re.search(r"cpu family\s*: (\d+).*?model name\s*: ([^\n]+)", facts, re.DOTALL)
    cpu = f"{found[2]} (family {found[1]})" if found else platform.machine()
    return f"{cpu}, Python {platform.python_version()}"
