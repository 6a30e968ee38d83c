import json
import os
import pty
import select
import subprocess

import pytest

from keyengine import Request, tenant_handle
from keyengine.stores import open_store
from support import BASE, command, json_lines, make_engine, run_cli, write_config, write_log

FLAGS = ["--model", "org/vlm", "--kv-dtype", "bf16", "--chunk-size", 4]
P = list(range(9))
ENGINE = make_engine(chunk_size=4)


def test_keys_answers_every_request_and_exits_1_if_one_is_refused():
    records = [{"request_id": "bad", "tokens": [-1]}, {"request_id": "good", "tokens": P}]
    text = "\n".join(map(json.dumps, records))
    refused, answered = json_lines(
        run_cli("keys", "-", *FLAGS, "--json", stdin=text, status=1).stdout
    )
    assert list(refused) == ["request_id", "error"] and refused["error"].startswith(
        "line 1: tokens[0]"
    )
    texts = ENGINE.keys(Request(P)).texts()
    rows = [{"start": 0, "end": 4, "key": texts[0]}, {"start": 4, "end": 8, "key": texts[1]}]
    assert answered == {"request_id": "good", "keys": rows}
    table = run_cli("keys", *FLAGS, stdin=text, status=1)
    assert f"4        8  {texts[1]}" in table.stdout and "line 1" in table.stderr


def test_flags_override_the_config(tmp_path):
    config = write_config(tmp_path / "config", BASE | {"chunk_size": 2})
    done = run_cli("keys", "--config", config, "--chunk-size", 4, stdin=json.dumps({"tokens": P}))
    assert ENGINE.keys(Request(P)).texts()[0] in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["keys"], "--model and --kv-dtype"),
        (["keys", "--config", "/nowhere.toml"], "No such file"),
        (["keys", "/nowhere.jsonl", *FLAGS], "No such file"),
        (["keys", "/", *FLAGS], "directory"),
        (["keys", *FLAGS, "--kv-dtype", "auto"], "resolved dtype"),
        (["keys", *FLAGS, "--chunk-size", 0], "chunk_size is 0"),
        (["keys", *FLAGS, "--schema", 3], "--schema"),
        (["keys", *FLAGS, "--schema", 1], "cannot be recomputed"),
        (["lookup", *FLAGS, "--store", "/nowhere"], "cannot open the store"),
        (["migrate", "plan", *FLAGS, "--store", "gs://x"], "scheme gs"),
        (["store"], "--store"),
        (["kyes"], "No such command"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_exits_2(arguments, message):
    assert message in run_cli(*arguments, status=2).stderr


def test_every_command_has_help():
    listed = run_cli("--help").stdout.partition("Commands:")[2]
    names = [line.split()[0] for line in listed.splitlines() if line.strip()]
    assert {"keys", "replay", "explain", "audit", "lookup", "store", "migrate", "serve"} <= set(
        names
    )
    for name in names:
        assert f"Usage: keyengine {name}" in run_cli(name, "--help").stdout


def test_text_from_a_log_cannot_steer_the_terminal():
    record = {"request_id": "\x1b]0;x\x07[bold]é", "tokens": P, "tags": {"a": "\x1b[2J"}}
    config = ["--model", "m", "--kv-dtype", "half", "--chunk-size", 4]
    text = f"{json.dumps(record)}\n{json.dumps({chr(27): 1})}"
    done = run_cli("keys", *config, stdin=text, status=1, env={"PYTHONIOENCODING": "ascii"})
    assert r"\x1b]0;x\x07[bold]\xe9" in done.stdout and "\x1b" not in done.stdout + done.stderr


def test_each_request_is_answered_before_the_next_arrives():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command("keys", *FLAGS, "--json"), **pipes) as process:
        for number in range(2):
            process.stdin.write(b'{"request_id": %d, "tokens": []}\n' % number)
            assert select.select([process.stdout], [], [], 60)[0]
            assert json.loads(process.stdout.readline())["request_id"] == number


@pytest.mark.parametrize("name", ["keys", "replay", "audit"])
def test_a_closed_or_full_output_shows_no_traceback(name, tmp_path):
    arguments = command(name, write_log(tmp_path / "log", [{"tokens": P}] * 3), *FLAGS)
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, "")
    with open("/dev/full", "w") as full:
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "keyengine: error: [Errno 28] No space left on device\n",
    )


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path):
    arguments = ["replay", write_log(tmp_path / "log", [{"tokens": P}] * 3), "--json"]
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    done = subprocess.run(command(*arguments), stdout=subprocess.PIPE, stderr=terminal, env=env)
    assert (
        b"reading the log" in os.read(screen, 1 << 16) and json.loads(done.stdout)["requests"] == 3
    )
    os.close(screen)
    os.close(terminal)
    assert run_cli(*arguments).stderr == ""


def test_replay_counts(tmp_path):
    records = [
        {"tokens": P},
        {"tokens": [*P[:4], *P[:4]]},
        {"tokens": P, "lora": "a"},
        {"tokens": 1},
    ]
    done = run_cli("replay", write_log(tmp_path / "log", records), *FLAGS, "--json", status=1)
    expected = {"requests": 4, "refused": 1, "chunks": 6, "distinct": 5, "hits": 1, "hit_tokens": 4}
    assert expected.items() <= json.loads(done.stdout).items()


def test_replay_of_a_trace():
    rows = [([0, 1, 2], 1100), ([0, 1, 3], 1536), ([0, 4], 1024)]
    text = "\n".join(json.dumps({"hash_ids": ids, "input_length": length}) for ids, length in rows)
    counts = json.loads(run_cli("replay", "--chunk-size", 512, "--json", stdin=text).stdout)
    assert (counts["chunks"], counts["distinct"], counts["hits"]) == (7, 4, 3)


def test_lookup_and_store(store_url):
    with open_store(store_url) as store:
        for salt in ("a", "b"):
            store.put(ENGINE.keys(Request(P, cache_salt=salt)).texts()[0], b"kv")
    text = "\n".join(json.dumps({"request_id": s, "tokens": P, "cache_salt": s}) for s in "abc")

    def hits():
        answers = json_lines(
            run_cli("lookup", *FLAGS, "--store", store_url, "--json", stdin=text).stdout
        )
        assert list(answers[0]) == ["request_id", "hit_tokens"]
        return [answer["hit_tokens"] for answer in answers]

    assert hits() == [4, 4, 0]
    assert tenant_handle("a") in run_cli("store", "--store", store_url).stdout
    run_cli("store", "erase", "--store", store_url, "--salt", "a", stdin="n\n", status=1)
    run_cli("store", "erase", "--store", store_url, "--yes", status=2)
    assert hits() == [4, 4, 0]
    run_cli("store", "--store", store_url, "erase", "--salt", "a", "--yes")
    assert hits() == [0, 4, 0]
    [left] = json.loads(run_cli("store", "--store", store_url, "--json").stdout)["holdings"]
    assert (left["tenant"], left["entries"], left["bytes"]) == (tenant_handle("b"), 1, 2)


def test_the_deprecation_warning_reaches_the_operator(tmp_path):
    config = write_config(tmp_path / "config", BASE | {"producers": ["placeholder_substitution"]})
    assert (
        "warning: placeholder_substitution is deprecated"
        in run_cli("keys", "--config", config).stderr
    )
