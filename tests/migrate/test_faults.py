"""Each fault gives a clear error, loses nothing, and a rerun ends where a clean run does."""

import gzip
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from keyengine import MigrationError, StoreError
from keyengine.stores import open_store
from migrate.fleet import Deployment, as_log, contents, plain_records, records_but_evidence
from support import free_port, run_cli, skip_unless, wait_until

RECORDS = plain_records(22, 50)  # more than one page of the journal

# Runs the real command, and kills it just before its Nth change to a file or message to Redis.
# With OPERATION:N, it counts the calls of that operation to S3.
KILLED = """
import os, signal, sys
from redis.connection import Connection
from keyengine.cli.main import main
from keyengine.kernel import native
operation, _, left = sys.argv.pop(1).rpartition(":")
left = int(left)
def counted(function):
    def call(*arguments, **options):
        global left
        left -= not operation or arguments[1:2] == (operation,)
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)
    return call
for name in ("link", "unlink", "replace", "fsync"):
    setattr(os, name, counted(getattr(os, name)))
def link_one_by_one(folder, descriptors, turn, wanted):
    return [link_in_c(folder, descriptors, turn, (each,))[0] for each in wanted]
if native:
    link_in_c, native.link_versions = counted(native.link_versions), link_one_by_one
Connection.send_packed_command = counted(Connection.send_packed_command)
if operation:
    from botocore.client import BaseClient
    BaseClient._make_api_call = counted(BaseClient._make_api_call)
main()
"""


def is_killed(site, verb, calls):
    command = [sys.executable, "-P", "-c", KILLED, str(calls), *map(str, site.arguments(verb))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


def assert_nothing_lost_or_wrong(site, legacy):
    store, expected = open_store(site.url), site.expected_after_apply()
    sizes = {entry.name: entry.size for entry in store.find(list(expected)) if entry}
    assert legacy.keys() <= sizes.keys()
    assert all(size == len(expected[name]) for name, size in sizes.items())


def assert_rerun_completes(site):
    site.apply()
    assert contents(site.url) == site.expected_after_apply()
    result = site.migration().verify()
    assert result.passed and result.equal == len(site.expected_after_apply()) // 2


def test_kill_9_at_random_points(store_url, tmp_path):
    site = Deployment(store_url, tmp_path, RECORDS, target="lmcache-inprocess")
    legacy, rng, counts = contents(store_url), random.Random(0), set()
    # Later and later, until a run gets through: a directory takes many more calls than Redis.
    is_redis, calls = store_url.startswith("redis"), 4
    while is_killed(site, "apply", calls):
        assert_nothing_lost_or_wrong(site, legacy)
        counts.add(sum(1 for _ in open_store(store_url).scan()))
        calls += rng.randint(1, max(2, calls // 8)) if is_redis else rng.randint(calls, 2 * calls)
    assert len(counts) > 1, "no kill fell between the first promotion and the last"
    assert_rerun_completes(site)

    whole, calls = contents(store_url), 10
    while contents(store_url) == whole:
        assert is_killed(site, "rollback", calls)
        calls += 1 + calls // 16
    site.migration().rollback()
    assert contents(store_url) == legacy and records_but_evidence(store_url) == []


def test_kill_9_on_s3(s3_server, tmp_path):
    site = Deployment(s3_server.url, tmp_path, plain_records(4, 10), target="lmcache-inprocess")
    legacy = contents(site.url)

    def promoted():
        return len(contents(site.url)) - len(legacy)

    for verb, call in (("apply", "PutObject:5"), ("apply", "CopyObject:25")):
        assert is_killed(site, verb, call)
        assert contents(site.url).items() <= site.expected_after_apply().items()
    assert 0 < promoted() < 40 and not site.migration().verify().passed
    site.migration().rollback()
    assert contents(site.url) == legacy

    assert is_killed(site, "apply", "CopyObject:30")
    assert_rerun_completes(site)
    assert is_killed(site, "rollback", "DeleteObjects:0") and site.migration().status().pending
    site.migration().rollback()
    assert contents(site.url) == legacy and records_but_evidence(site.url) == []


MANY = plain_records(600, 4)  # enough for apply to start its workers


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


# Stops for good once its workers have made a page.
STALLED = """
import sys, time
from keyengine import KeyEngine
from keyengine.logs import read_log
from keyengine.migration import Migration
from keyengine.stores import open_store
def stall(stage, done, total):
    if stage == "promoting":
        print(flush=True)
        time.sleep(120)
config, url, log = sys.argv[1:]
migration = Migration(KeyEngine(config), open_store(url), progress=stall, processes=2)
migration.apply(read_log(log), trust_log=True)
"""


def test_workers_end_with_their_runner(store_url, tmp_path):
    site = Deployment(store_url, tmp_path, MANY)
    legacy = contents(store_url)
    command = [sys.executable, "-P", "-c", STALLED, site.config, site.url, site.log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as runner:
        runner.stdout.readline()
        workers = children_of(runner.pid)
        runner.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
    assert site.migration().rollback().removed.entries >= 1000
    assert contents(store_url) == legacy


def test_a_killed_worker_is_reported_and_a_rerun_completes(tmp_path):
    (tmp_path / "store").mkdir()
    site = Deployment(tmp_path / "store", tmp_path, MANY)

    def kill_a_worker(*_):
        for worker in multiprocessing.active_children():
            worker.kill()

    with pytest.raises(MigrationError, match="worker process was killed"):
        site.migration(progress=kill_a_worker, processes=2).apply(as_log(MANY), trust_log=True)
    assert site.migration().status().pending
    for already in (0, 2400):
        report = site.migration(processes=2).apply(as_log(MANY), trust_log=True)
        assert (report.promoted.entries, report.already_promoted.entries) == (
            2400 - already,
            already,
        )
    assert_rerun_completes(site)


def test_rollback_after_a_kill_finds_all_that_was_made(tmp_path):
    site = Deployment(tmp_path, tmp_path, RECORDS)
    legacy = contents(tmp_path)
    assert is_killed(site, "apply", 200) and contents(tmp_path) != legacy
    site.migration().rollback()
    assert contents(tmp_path) == legacy


class SmallDisk:
    """A tmpfs in a private mount namespace, which vanishes with the shell that holds it."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        skip_unless(shutil.which("unshare"), "unshare is not installed")
        command = ["unshare", "--map-root-user", "--mount", "sh"]
        self.shell = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.path = Path(f"/proc/{self.shell.pid}/root{folder}")

    def mount(self, options):
        self.shell.stdin.write(
            f"mount -t tmpfs -o {options} none '{self._folder}'; echo $?\n".encode()
        )
        return self.shell.stdout.readline() == b"0\n"


@pytest.fixture
def disk(tmp_path):
    disk = SmallDisk(tmp_path / "disk")
    with disk.shell:
        skip_unless(disk.mount("size=64m"), "this user cannot mount a tmpfs")
        yield disk


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("nr_inodes=1500", "No space left on device"),
        (f"size={1100 * 4 + 8}k", "No space left on device"),
        ("ro", "Read-only file system"),
    ],
    ids=["full midway", "full for the journal", "read-only"],
)
def test_a_full_or_read_only_disk(disk, tmp_path, options, cause):
    assert disk.mount("remount,nr_inodes=9999")
    site = Deployment(disk.path, tmp_path, RECORDS)
    legacy = contents(disk.path)
    assert disk.mount(f"remount,{options}")
    is_foreseen = options.startswith("size")
    planned = run_cli(*site.arguments("plan"), status=int(is_foreseen))
    assert ("apply would refuse" in planned.stdout) == is_foreseen
    assert cause in run_cli(*site.arguments("apply"), status=1).stderr
    assert_nothing_lost_or_wrong(site, legacy)
    assert disk.mount("remount,rw,size=64m,nr_inodes=9999")
    assert_rerun_completes(site)


def test_rollback_needs_no_room_on_the_disk(disk, tmp_path):
    site = Deployment(disk.path, tmp_path, plain_records(2, 2))
    legacy = contents(disk.path)
    site.apply()
    with pytest.raises(OSError, match="No space"):
        (disk.path / ".keyengine/filler").write_bytes(bytes(65 << 20))
    assert site.migration().rollback().removed.entries == 4
    assert contents(disk.path) == legacy and site.migration().status().schema is None


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_full_or_read_only_redis(own_redis, tmp_path, fault):
    site, send = Deployment(own_redis.url, tmp_path, RECORDS), own_redis.client.execute_command
    legacy = contents(site.url)
    if fault == "full":
        send("CONFIG", "SET", "maxmemory", own_redis.client.info()["used_memory"] + 100_000)
    else:
        send("REPLICAOF", "127.0.0.1", free_port())
    printed = run_cli(*site.arguments("apply"), status=1).stderr
    assert ("maxmemory" if fault == "full" else "read only") in printed
    assert_nothing_lost_or_wrong(site, legacy)
    send("CONFIG", "SET", "maxmemory", 0)
    send("REPLICAOF", "NO", "ONE")
    assert_rerun_completes(site)


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_redis_restart(own_redis, tmp_path, comes_back):
    site = Deployment(own_redis.url, tmp_path, RECORDS)

    def restart(stage, done, total):
        if stage == "promoting":
            own_redis.kill()
            if comes_back:
                own_redis.start()

    with pytest.raises(StoreError, match="lock is lost" if comes_back else "cannot lock the store"):
        site.apply(progress=restart)
    if not comes_back:
        own_redis.start()
    assert site.migration().status().pending == ["0002_rekey_to_schema_2"]
    assert_rerun_completes(site)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_truncated_log(tmp_path, pack):
    (tmp_path / "store").mkdir()
    site = Deployment(tmp_path / "store", tmp_path, RECORDS)
    legacy, whole = contents(site.url), pack(site.log.read_bytes())
    site.log.write_bytes(whole[:-20])
    assert "line " in run_cli(*site.arguments("plan"), status=1).stderr
    assert "nothing was changed" in run_cli(*site.arguments("apply"), status=1).stderr
    assert contents(site.url) == legacy and open_store(site.url).record_names() == []
    site.log.write_bytes(whole)
    assert_rerun_completes(site)


def test_entries_evicted_mid_run(store_url, tmp_path):
    site, store = Deployment(store_url, tmp_path, plain_records(3, 4)), open_store(store_url)
    victims = site.engine.legacy_keys(site.requests.pop()).texts()
    report = site.apply(progress=lambda *_: store.delete(filter(None, store.find(victims))))
    assert (report.promoted.entries, report.skipped["evicted"].entries) == (8, 4)
    assert_rerun_completes(site)
