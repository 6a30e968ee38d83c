"""Every request that an engine began is in its log, or in a gap that covers its time."""

import gc
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from keyengine import LogError, Request
from keyengine.logs import LogWriter, engine_log, read_log
from keyengine.logs.engine_log import EngineLog
from keyengine.logs.sources import Logs
from logs.kit import gaps_in, numbers_in, read, read_all, serve, served
from support import ROOT, wait_until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


def wait_for(path, number):
    wait_until(lambda: path.exists() and number in numbers_in(read_log(path)), "the record")


def by_rename(path):
    path.rename(f"{path}.1")


def by_rename_and_create(path):
    by_rename(path)
    path.touch()


def by_copy_and_truncation(path):
    path.with_name(f"{path.name}.1").write_bytes(path.read_bytes())
    os.truncate(path, 0)


each_rotation = pytest.mark.parametrize(
    "rotate", [by_rename, by_rename_and_create, by_copy_and_truncation]
)


@each_rotation
def test_an_engine_s_log_survives_rotation(path, rotate):
    log = EngineLog(str(path))
    serve(log, 1, 2)
    wait_for(path, 2)
    rotate(path)
    serve(log, 3)
    log.close()
    assert numbers_in(read_log(path)) == [3]
    entries = read_all(path, f"{path}.1", edges=True)
    assert (numbers_in(entries), gaps_in(entries), log.dropped) == ([1, 2, 3], [], 0)
    assert sorted(os.listdir(path.parent)) == [path.name, f"{path.name}.1"]


@each_rotation
def test_a_log_writer_survives_rotation_and_a_change_of_folder(path, rotate, monkeypatch):
    monkeypatch.chdir(path.parent)
    with LogWriter(path.name) as writer:
        writer.write(Request([1]))
        monkeypatch.chdir(ROOT)
        rotate(path)
        writer.write(Request([2]))
        assert [numbers_in(read_log(each)) for each in (f"{path}.1", path)] == [[1], [2]]
    with pytest.raises(ValueError, match="closed"):
        writer.write(Request([3]))


def test_a_log_writer_raises_when_its_folder_is_gone(path):
    with LogWriter(path) as writer:
        path.unlink()
        path.parent.rmdir()
        with pytest.raises(LogError, match="cannot write the log"):
            writer.write(Request([1]))


def test_records_that_a_truncation_or_a_lost_file_took_are_a_gap(path):
    log = EngineLog(str(path))
    serve(log, 1)
    wait_for(path, 1)
    copy = path.read_bytes()
    between = time.time()
    serve(log, 2, 3)
    wait_for(path, 3)
    os.truncate(path, 0)
    serve(log, 4)
    log.close()
    (path.parent / "old").write_bytes(copy)
    *entries, gap = read_all(path.parent)
    assert (numbers_in(entries), gap.gap, gap.dropped) == ([1, 4], "missing", 2)
    assert gap.started <= between <= gap.timestamp
    assert gaps_in(read_all(path)) == []
    assert gaps_in(read_all(path, edges=True)) == [("earlier", 3)]


def test_at_its_cap_it_counts_barely_grows_and_resumes_after_rotation(path):
    log = EngineLog(str(path), max_bytes=2000)
    for number in range(200):
        serve(log, number)
        time.sleep(0.001)
    wait_until(lambda: log.dropped + len(numbers_in(read_log(path))) == 200, "the last drop")
    kept = [line for line in path.read_bytes().splitlines(keepends=True) if b"tokens" in line]
    assert 1000 < len(b"".join(kept)) <= 2000
    assert 1 <= len(gaps_in(read_log(path))) <= 9
    by_rename(path)
    serve(log, 200)
    log.close()
    entries = read_all(path.parent, edges=True)
    assert numbers_in(entries) == [*range(len(kept)), 200]
    assert {entry.gap for entry in entries} == {None, "size_cap"}
    assert sum(entry.dropped for entry in entries) == log.dropped == 200 - len(kept)


def test_a_hung_disk_stops_neither_a_request_nor_the_shutdown(path, monkeypatch, caplog):
    """A pipe that nobody reads takes a few pages, and then no write returns."""
    monkeypatch.setattr(engine_log, "QUEUE_BYTES", 500_000)
    monkeypatch.setattr(engine_log, "CLOSE_SECONDS", 0.05)
    os.mkfifo(path)
    log = EngineLog(str(path))
    with path.open("rb") as pipe:
        for number in range(300):
            log.write(log.begin(), served(number, Request([number] * 40_000)))
        log.close()
        assert "does not answer" in caplog.text and "missing from the request log" in caplog.text
        entries = read(pipe.read())
    assert {entry.gap for entry in entries} == {None, "queue_full"}
    assert sum(entry.dropped for entry in entries) == log.dropped > 200
    assert len(numbers_in(entries)) + log.dropped == 300


@contextmanager
def full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_a_gap_and_no_half_record(path, monkeypatch):
    monkeypatch.setattr("logging.Logger.warning", lambda *_: None)  # pytest's files are full too
    log = EngineLog(str(path))
    serve(log, 1)
    wait_for(path, 1)
    with full_at(path.stat().st_size + 30):
        lost = log.begin()
        log.write(lost, served(2))
        wait_until(lambda: log.dropped, "the failed write")
    serve(log, 3)
    log.close()
    entries = read_all(path, edges=True)
    assert (numbers_in(entries), gaps_in(entries)) == ([1, 3], [("write_error", 1)])
    assert [entry.started for entry in entries if entry.gap] == [lost.started]
    assert not any(entry.is_unreadable for entry in entries)


def test_requests_that_never_end_are_a_gap(path, caplog):
    log = EngineLog(str(path))
    log.begin()
    gc.collect()
    running = log.begin()
    log.close()
    entries = read_all(path, edges=True)
    assert {entry.gap for entry in entries} == {"unfinished"}
    assert sum(entry.dropped for entry in entries) == log.dropped == 2
    assert entries[-1].started <= running.started <= entries[-1].timestamp
    assert sum(entry.dropped for entry in read_log(path, stops=True)) == 2
    assert list(read_log(path)) == [] and "stops=True" in caplog.text


@pytest.mark.parametrize("request_", ["limit", Request([1], tags={"t": float("inf")})])
def test_a_request_that_no_record_can_hold_is_an_unknown_writer(path, request_):
    log = EngineLog(str(path))
    log.write(log.begin(), served(1, request_))
    log.close()
    [entry] = read_all(path, edges=True)
    assert entry.request_id == "r1" and "could not put it into a record" in entry.unknown_writer


_NODE = """
import sys
from keyengine.logs.engine_log import EngineLog
from logs.kit import serve
log = EngineLog(sys.argv[1])
serve(log, 1)
for line in sys.stdin:
    in_flight = log.begin()
    print(in_flight.started, flush=True)
"""


@pytest.fixture
def node(path):
    """A process that has logged one request, and begins another for each line that it is sent."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _NODE, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        bufsize=0,
    ) as process:
        wait_for(path, 1)
        wait_for_marker(path, is_idle=True)
        yield process


def wait_for_marker(path, *, is_idle):
    [marker] = path.parent.glob(".*.open")
    wait_until(lambda: marker.read_text().split()[::2] == ["1", f"{is_idle:d}"], "the marker")


def test_a_kill_is_a_gap_from_the_oldest_request_in_flight(path, node):
    node.stdin.write(b"\n")
    began = float(node.stdout.readline())
    wait_for_marker(path, is_idle=False)
    EngineLog(str(path)).close()  # a neighbour does not take it for dead
    assert gaps_in(read_all(path)) == []
    node.kill()
    node.wait()
    killed = time.time()
    *_, unclosed = read_all(path, edges=True)
    assert (unclosed.gap, unclosed.timestamp) == ("unclosed", None) and unclosed.started <= began
    for _ in range(2):
        EngineLog(str(path)).close()
    [crash] = [entry for entry in read_all(path, edges=True) if entry.gap]
    assert crash.gap == "crash" and crash.started == pytest.approx(began, abs=1e-5)
    assert killed <= crash.timestamp and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("keeps_file", [True, False])
def test_killing_an_idle_engine_leaves_no_gap(path, node, keeps_file):
    node.kill()
    node.wait()
    if not keeps_file:
        by_rename(path)
    EngineLog(str(path)).close()
    assert [entry.request_id for entry in read_all(path.parent, edges=True)] == ["r1"]
    with Logs([str(path.parent)]) as logs:
        assert logs.count() == 1


def test_two_writers_and_many_rotations_lose_nothing(path):
    logs = [EngineLog(str(path)) for _ in range(2)]
    threads = [
        threading.Thread(target=serve, args=(log, *range(first, 2000, 2)))
        for first, log in enumerate(logs)
    ]
    for thread in threads:
        thread.start()
    for rotation in range(30):
        time.sleep(0.002)
        if path.exists():
            path.rename(f"{path}.{rotation}")
    for thread, log in zip(threads, logs, strict=True):
        thread.join()
        log.close()
    entries = read_all(path.parent, edges=True)
    assert (sorted(numbers_in(entries)), gaps_in(entries)) == (list(range(2000)), [])
