"""Several files as one log, and flags that are given more than once."""

import gzip
import json
import os
import resource
import subprocess

import pytest

from keyengine import LogError
from keyengine.logs.sources import Logs
from logs.kit import lines, numbers_in, read_all
from support import command, json_lines, run_cli, write_log


def timed(path, *times):
    return write_log(path, [{"tokens": [time] * 8, "timestamp": time} for time in times])


def test_files_are_merged_by_time_whatever_their_order_and_each_is_read_once(tmp_path):
    (tmp_path / "node").mkdir()
    first, second = timed(tmp_path / "a", 2, 5, 3), timed(tmp_path / "node/b", 1, 4, 6)
    (tmp_path / "link").symlink_to(first)
    (tmp_path / "node/loop").symlink_to(tmp_path)
    (tmp_path / ".hidden").write_text("no log")
    for names in ([first, second], [second, first, first], [tmp_path, second]):
        assert numbers_in(read_all(*names)) == [1, 2, 4, 5, 3, 6]
    assert read_all(first, second)[1].where == f"{first}, line 1"
    assert read_all(first)[0].where == "line 1"


def test_more_rotated_files_than_may_be_open(tmp_path):
    for number in range(1, 300):
        timed(tmp_path / f"log.{300 - number}", number)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        assert numbers_in(read_all(tmp_path)) == list(range(1, 300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_pipe_can_be_counted_and_read_twice():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(lines({"tokens": [1]}, {"tokens": [2]}).encode()))
    os.close(writer)
    with Logs([f"/dev/fd/{reader}"]) as logs:
        assert [logs.count(), numbers_in(logs), numbers_in(logs)] == [2, [1, 2], [1, 2]]
    os.close(reader)


@pytest.mark.parametrize("rotate", [lambda path: path.rename(f"{path}.1"), lambda path: None])
def test_a_rotation_between_passes_is_reported(tmp_path, rotate):
    path = timed(tmp_path / "log", 1, 2)
    with Logs([str(path)]) as logs:
        rotate(path)
        timed(path, 3)
        with pytest.raises(LogError, match="was rotated while the command ran"):
            list(logs)


def test_a_command_reads_every_log_that_it_is_given(tmp_path):
    (tmp_path / "folder").mkdir()
    timed(tmp_path / "folder/c", 3)
    logs = [timed(tmp_path / "a", 1), timed(tmp_path / "b", 2), "--log", tmp_path / "folder"]
    done = run_cli("replay", *logs, "--log", "-", "--json", stdin=lines({"tokens": [4]}))
    assert json.loads(done.stdout)["requests"] == 4
    done = run_cli("replay", "--log", logs[0], "--json", stdin=lines({"tokens": [4]}))
    assert json.loads(done.stdout)["requests"] == 1


def test_a_gap_is_named_and_an_unknown_writer_is_refused(tmp_path):
    flags = ("--model", "m", "--kv-dtype", "bf16", "--json")
    text = lines({"tokens": [1]}, {"dropped": 2, "gap": "size_cap"})
    done = run_cli("keys", *flags, stdin=text)
    assert len(json_lines(done.stdout)) == 1 and "2 record(s) are missing" in done.stderr
    done = run_cli("replay", *flags, stdin=text + lines({"unknown_writer": "cut"}), status=1)
    counts = json.loads(done.stdout)
    assert (counts["requests"], counts["refused"]) == (2, 1) and "size cap" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "."], "holds no files"),
        (["replay", "--log", "absent"], "cannot read 'absent'"),
        (["replay", "redis://:hunter2@host:1"], "redis://***@host:1"),
        (["replay", "--config", "a", "--config=b"], "--config is given 2 times"),
        (["migrate", "status", "--store", "a", "--store", "b"], "--store is given 2 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call(tmp_path, arguments, message):
    assert message in run_cli(*arguments, cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(("first", "warns"), [(1, False), (8, True)])
def test_a_setting_may_be_overridden_but_not_in_silence(first, warns):
    flags = ("--chunk-size", first, "--chunk-size", 1, "--json")
    done = run_cli("replay", *flags, stdin=lines({"tokens": [1, 2]}))
    assert (json.loads(done.stdout)["chunks"], "only the last" in done.stderr) == (2, warns)


def test_a_command_does_not_feed_on_its_own_output(tmp_path):
    log = timed(tmp_path / "log", 1)
    before = log.read_bytes()
    with log.open("ab") as output:
        done = subprocess.run(command("convert", tmp_path), stdout=output, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"an input too" in done.stderr and log.read_bytes() == before


@pytest.mark.parametrize("stays_cached", [True, False])
def test_the_kernel_may_forget_what_was_read_of_a_long_log(tmp_path, monkeypatch, stays_cached):
    path = timed(tmp_path / "log", *range(1, 5001))
    forgotten = []
    advise = os.posix_fadvise

    def noted(descriptor, start, length, advice):
        advise(descriptor, start, length, advice)
        forgotten.extend(range(start, start + length))

    monkeypatch.setattr("keyengine.logs.files._UNCACHED_AT_ONCE", 4096)
    monkeypatch.setattr(os, "posix_fadvise", noted)
    logs = Logs([str(path)])
    logs.stays_cached = stays_cached
    assert numbers_in(logs.once()) == list(range(1, 5001))
    assert forgotten == list(range(0 if stays_cached else os.path.getsize(path) // 4096 * 4096))
