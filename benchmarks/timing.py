"""Times contenders in turn within each round, so that a busy moment hits them all alike."""

import gc
import itertools
import json
import math
import platform
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = Callable[[], object]

_LEAST_ROUNDS = 15
_TRIES = 3  # the first warms the caches, and any may be interrupted
_SAMPLE_NANOSECONDS = 1_000_000  # long enough that reading the clock does not count


def race(contenders: dict[str, Work], seconds: float = 2) -> dict[str, list[float]]:
    """Each contender's nanoseconds a call, in each round: this thread's CPU time, at best."""
    calls = {name: _calls_in_a_sample(work) for name, work in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    # What runs first leaves the heap and the caches to what runs next, so the order changes.
    shuffler = random.Random(0)
    deadline = time.monotonic() + seconds
    for finished in itertools.count():
        if finished >= _LEAST_ROUNDS and time.monotonic() > deadline:
            break
        for name in shuffler.sample(list(contenders), len(contenders)):
            tries = [_sample(contenders[name], calls[name]) for _ in range(_TRIES)]
            samples[name].append(min(tries))
    return samples


def _calls_in_a_sample(work: Work) -> int:
    quickest = min(_sample(work, 1) for _ in range(3))
    return math.ceil(_SAMPLE_NANOSECONDS / max(quickest, 100))


def _sample(work: Work, calls: int) -> float:
    gc.disable()
    try:
        start = time.thread_time_ns()
        for _ in range(calls):
            work()
        return (time.thread_time_ns() - start) / calls
    finally:
        gc.enable()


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
