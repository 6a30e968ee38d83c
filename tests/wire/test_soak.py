"""32 clients of mixed tenants, while the server is killed and restarted. Bounded in count and time.

KEYENGINE_SOAK_CALLS lengthens it.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from keyengine import KeyEngine
from keyengine.stores import open_store
from wire.kit import fill
from wire.soak_clients import CALLS, CLIENTS_EACH, PROCESSES, SETTINGS, cases, run_clients, share

FLAT_BYTES = 2 << 20  # a server that leaked 300 bytes a call would exceed this


def resident_bytes(process_id):
    pages = Path(f"/proc/{process_id}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("kind", ["directory", "redis_server"])
def test_no_wrong_answer_and_flat_memory(serve, store, request, kind):
    engine = KeyEngine(SETTINGS)
    url, bind = store.url, None
    if kind != "directory":
        url, bind = request.getfixturevalue(kind).url, "tcp://127.0.0.1:*"
    with open_store(url) as opened:
        for each, chunks in cases():
            fill(engine, opened, engine.keys(each), chunks)
    service = serve(url=url, bind=bind, settings=SETTINGS)
    spawn = multiprocessing.get_context("spawn")
    counts, stop = spawn.RawArray("q", PROCESSES * CLIENTS_EACH), spawn.RawValue("b")
    process_ids = spawn.RawArray("q", PROCESSES)

    with ProcessPoolExecutor(PROCESSES, spawn, share, (counts, stop, process_ids)) as pool:
        runs = [pool.submit(run_clients, service.endpoint, n) for n in range(PROCESSES)]

        def go_on(calls):
            """Until that many more calls are answered, some of them for every client."""
            before = list(counts)
            while sum(counts) < sum(before) + calls or any(map(int.__eq__, counts, before)):
                assert not any(run.done() for run in runs), [run.result() for run in runs]
                time.sleep(0.05)

        def memory():
            return [resident_bytes(each) for each in (service.process.pid, *process_ids)]

        try:
            for end in (service.kill, service.stop, service.kill):
                go_on(CALLS // 12)
                end()
                service.start()
            go_on(CALLS // 3)
            before = memory()
            go_on(CALLS)
            growth = [late - early for late, early in zip(memory(), before, strict=True)]
        finally:
            stop.value = 1
        wrong, outages = zip(*(run.result() for run in runs), strict=True)
    print(f"{sum(counts)} answers, {sum(outages)} outages, growth in bytes {growth}")
    assert wrong == ([],) * PROCESSES
    assert all(outages)
    assert max(growth) < FLAT_BYTES
    service.stop()
    assert "tenant-" not in service.log and "internal" not in service.log
