"""convert without vLLM. A stand-in server makes the faults that a real one will not."""

import json
import signal
import subprocess
import threading
import time
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from docs.test_manual import run_shell
from keyengine import LoRA, Request
from keyengine.convert import render
from logs.kit import IMAGE, convert, lines, numbers_in, read
from support import command, wait_until

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "base"}, {"id": "loaded", "parent": "base"}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.calls.append((self.path, self.headers["Authorization"], body))
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        answer = server.respond(body)
        with server.lock:
            server.busy -= 1
        if answer is not None:
            self.answer(*answer)

    def answer(self, status, reply):
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(render, "_BACKOFF_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.calls, server.busy, server.most_busy = threading.Lock(), [], 0, 0
        server.respond = lambda body: (200, {"token_ids": [body.get("seed", 1)]})
        server.flags = ("--render", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def chats(count):
    return lines(*(CHAT | {"seed": number} for number in range(count)))


def test_output_keeps_its_order_under_bounded_concurrency(server):
    three = threading.Barrier(3, timeout=30)

    def respond(body):
        three.wait()
        time.sleep(0.01 * (2 - body["seed"] % 3))
        return 200, {"token_ids": [body["seed"]]}

    server.respond = respond
    entries, _ = convert(chats(30), *server.flags, "--concurrency", 3)
    assert (numbers_in(entries), server.most_busy) == (list(range(30)), 3)
    assert all(entry.output_unknown for entry in entries)


@pytest.mark.parametrize("failure", [(429, b""), (503, b""), None], ids=str)
def test_a_failed_call_is_tried_again_so_many_times(server, failure):
    tries = Counter()

    def respond(body):
        tries[body["seed"]] += 1
        return failure if tries[body["seed"]] <= body["seed"] else (200, {"token_ids": [7]})

    server.respond = respond
    entries, _ = convert(chats(4), *server.flags, "--retries", 2, status=1)
    assert [bool(entry.unknown_writer) for entry in entries] == [False, False, False, True]
    assert tries == {0: 1, 1: 2, 2: 3, 3: 3}


def test_a_server_that_has_gone_is_given_up_and_no_line_is_dropped(server):
    server.respond = lambda body: None
    entries, errors = convert(chats(200), *server.flags, "--retries", 0, status=1)
    assert [bool(entry.unknown_writer) for entry in entries] == [True] * 200
    assert len(server.calls) < 40 and "stopped answering" in errors and errors.count("\n") < 6


def test_a_server_that_hangs_times_out(server):
    server.respond = lambda body: time.sleep(1)
    [entry], _ = convert(chats(1), *server.flags, "--timeout", 0.3, "--retries", 0, status=1)
    assert "timed out" in entry.unknown_writer


SPAN = {"image": [{"offset": 0, "length": 1}]}


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (400, {"error": {"message": "too long\x1b"}}, "answered 400: too long\\x1b"),
        (307, b"", "answered 307"),
        (200, b"<html>", "not JSON"),
        (200, [], "no prompt"),
        (200, {"tokens": [1]}, "no render reply"),
        (200, {"token_ids": [-1]}, "tokens[0] is -1"),
        (200, {"token_ids": [1], "steering": 3}, "'steering'"),
        (200, {"token_ids": [1], "content_parts": [{}]}, "'content_parts'"),
        (200, {"token_ids": [1], "sampling_params": {"new": 1}}, "sampling_params.new"),
        (200, {"token_ids": [1], "kv_transfer_params": {"lmcache.token_drop": 1}}, "token_drop"),
        (200, {"token_ids": [1], "kv_transfer_params": {"mrope_position_delta": 1}}, "positions"),
        *(
            (200, {"token_ids": [1], "features": {"mm_placeholders": SPAN} | features}, message)
            for features, message in [
                ({"mm_hashes": {}}, "no identifier"),
                ({"mm_hashes": {"image": ["renderer0-mm-1-image-0"]}}, "numbers media"),
                ({"mm_hashes": {"image": ["content:a"]}, "crops": [1]}, "'crops'"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reply_that_cannot_be_read_is_an_unknown_writer(server, status, reply, message):
    server.respond = lambda body: (status, reply)
    labelled = {"custom_id": "a", "timestamp": 5, "body": CHAT}
    [entry], _ = convert(lines(labelled), *server.flags, status=1)
    assert message in entry.unknown_writer and len(server.calls) == 1
    assert (entry.request_id, entry.timestamp) == ("a", 5)


def test_an_unmarked_id_that_is_no_hash_is_a_client_s(server):
    features = {"mm_hashes": {"image": ["cat"]}, "mm_placeholders": SPAN}
    server.respond = lambda body: (200, {"token_ids": [1], "features": features})
    [entry], _ = convert(chats(1), *server.flags)
    [item] = entry.request.mm
    assert (item.identifier, item.legacy_identifier) == ("uuid:cat", "cat")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CHAT | {"extra_body": {"cache_salt": "a"}}, "'extra_body'"),
        (CHAT | {"system": "Be brief."}, "Anthropic"),
        ({"prompt": "a", "prompt_embeds": "AAAA"}, "embeddings"),
        ({"messages": [{"content": [{"type": "prompt_embeds", "data": "A"}]}]}, "embeddings"),
        ({"messages": [{"content": [IMAGE]}]}, "--fetch-media"),
        ({"url": "/v1/embeddings", "body": CHAT}, "the url is '/v1/embeddings'"),
        ({"url": "/v1/responses", "body": {"input": "a"}}, "neither"),
        ({"body": CHAT, "headers": {"x-tenant": "a"}}, "unknown field 'headers'"),
        ({"chunk_hashes": []}, "lookup-hash log"),
        ({"tokens": [1], "salt": "a"}, "unknown field 'salt'"),
        ({"input": "a"}, "no request body"),
        ('{"messages": [], "model": "a", "model": "b"}', "twice"),
        ('{"messages": [', "not valid JSON"),
        ("a stray line", "no request body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_line_that_cannot_be_converted_is_kept_and_not_sent(server, line, message):
    text = chats(1) + (f"{line}\n" if isinstance(line, str) else lines(line)) + chats(1)
    entries, _ = convert(text, *server.flags, status=1)
    assert [bool(entry.known) for entry in entries] == [True, False, True]
    assert message in entries[1].unknown_writer and "line 2" in entries[1].unknown_writer
    assert len(server.calls) == 2


def test_the_operator_can_waive_a_field_and_vouch_for_urls(server):
    body = {"messages": [{"content": [IMAGE]}]}
    flags = ("--ignore-field", "headers", "--fetch-media")
    [entry], _ = convert(lines({"body": json.dumps(body), "headers": {}}), *server.flags, *flags)
    assert entry.request == Request([1])


def test_a_name_that_is_not_the_base_model_s_is_a_lora(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    bodies = [CHAT | {"model": name} for name in (None, "base", "alias", "loaded", "sql")]
    url = f"{server.flags[1]}/v1/chat/completions/render"
    entries, errors = convert(lines(*bodies), "--render", url, "--base-model", "alias")
    assert [entry.request.lora for entry in entries] == [*[None] * 3, LoRA("loaded"), LoRA("sql")]
    assert "by name alone: 'loaded', 'sql'" in errors
    sent = ("/v1/chat/completions/render", "Bearer key", bodies[1] | {"mm_payload": "none"})
    assert server.calls == [sent] * 5


def test_prompts_of_token_ids_and_request_logs_need_no_server():
    identity = {"cache_salt": "s", "kv_transfer_params": {"lmcache.tag.a": "b"}}
    text = lines({"model": "m", "prompt": [[1], [2]]} | identity, {"tokens": [3]}, {"dropped": 1})
    entries, _ = convert(text, "--base-model", "m")
    assert entries[1].request == Request([2], cache_salt="s", tags={"a": "b"})
    assert (numbers_in(entries), entries[-1].dropped) == ([1, 2, 3], 1)
    bodies = [{"prompt": [1], "model": "m"}, {"prompt": [1], "truncate_prompt_tokens": 1}, CHAT]
    entries, _ = convert(lines(*bodies), status=1)
    assert ["--render" in entry.unknown_writer for entry in entries] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--render", "127.0.0.1:1"], "http://HOST:PORT"),
        (["--render", "http://me:hunter2@127.0.0.1:1"], "http://***@127.0.0.1:1"),
        (["--lora", "sql"], "NAME=FOLDER"),
        (["--lora", "sql=/no/such/folder"], "cannot digest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call(flags, message):
    assert message in convert(chats(1), *flags, status=2)[1]


def test_no_input_is_no_success():
    assert "0 request(s)" in convert("", status=1)[1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_does_not_pass_for_a_whole_one(server, stop):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    heed = partial(signal.signal, stop, signal.SIG_DFL)  # a shell's background job ignores SIGINT
    with subprocess.Popen(command("convert", *server.flags), preexec_fn=heed, **pipes) as process:
        process.stdin.write(chats(1).encode())
        process.stdin.flush()
        wait_until(lambda: server.calls, "the first call")
        process.send_signal(stop)
        assert "stopped before the end" in read(process.stdout.read())[-1].unknown_writer
    assert process.returncode == 1


def test_the_manual_s_example_runs(tmp_path):
    [entry] = read(run_shell("docs/converting.md", tmp_path))
    assert entry.request == Request([1, 2, 3], cache_salt="acme")
