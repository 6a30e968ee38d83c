"""Lines in the forms of vLLM's request logger. The engines' tests use the real one."""

import json

import pytest

from keyengine import Request
from logs.kit import IMAGE, convert, lines

PREFIX = "(APIServer pid=7) INFO 01-15 08:00:00 [request_logger.py:63] "
LORA = "LoRARequest(lora_name='s, q)l', lora_int_id=1, lora_path='/a', load_inplace=False)"
HOSTILE = "it's \", prompt_token_ids: [9], lora_request: None. Received request x: "


def log(*messages):
    return "".join(f"{PREFIX}{message}\n" for message in messages)


def details(name="cmpl-a-0", tokens=(1, 2), embeds=None):
    return (
        f"Request {name} details: prompt: {HOSTILE!r}, prompt_token_ids: {list(tokens)}, "
        f"prompt_embeds shape: {embeds}."
    )


def received(name="cmpl-a-0", lora=None, extra=None):
    params = f"SamplingParams(n=1, stop={[', extra_args=3)']}, extra_args={extra})"
    return f"Received request {name}: params: {params}, lora_request: {lora}."


def body(**fields):
    return f"Request a JSON body: {json.dumps(fields)}"


TAGS = {"kv_transfer_params": {"lmcache.tag.team": "a), b"}}
BOTH = log(details(), received(lora=LORA, extra=TAGS))
EXPECTED = Request([1, 2], lora="s, q)l", tags={"team": "a), b"})


@pytest.mark.parametrize(
    "text",
    [
        BOTH,
        "a banner\n" + BOTH + log(f"Generated response a: output: {received()!r}") + "  a trace\n",
        BOTH.replace("INFO", "\x1b[32mINFO\x1b[0m").replace("\n", "\r\n"),
        BOTH.replace(PREFIX, "vllm | "),
        lines(*({"log": line, "stream": "stdout"} for line in BOTH.splitlines(keepends=True))),
        lines(
            *({"message": line[len(PREFIX) :], "levelname": "INFO"} for line in BOTH.splitlines())
        ),
        log(
            f"Received request a: prompt: {HOSTILE!r}, params: SamplingParams(extra_args={TAGS}), "
            f"prompt_token_ids: [1, 2], lora_request: {LORA}, prompt_adapter_request: None."
        ),
    ],
    ids=["plain", "noise", "colour", "own format", "docker", "json", "one line"],
)
def test_a_request_is_read_with_a_warning_about_salts(text):
    [entry], errors = convert(text)
    assert entry.request == EXPECTED and entry.timestamp is None
    assert "neither a salt nor media" in errors


def test_a_logged_body_gives_each_of_its_prompts_the_salt():
    second = [details("cmpl-a-1", [3]), received("cmpl-a-1")]
    text = log(body(prompt=["a", "b"], cache_salt="s"), details(), received(), *second)
    entries, errors = convert(text)
    assert [entry.request for entry in entries] == [
        Request(t, cache_salt="s") for t in ([1, 2], [3])
    ]
    assert "salt" not in errors


def test_lines_are_joined_across_processes_and_rotated_files(tmp_path):
    (tmp_path / "1").write_text(log(details("x", [1]), details("y", [2]), received("y")))
    (tmp_path / "2").write_text("2027-01-15T08:00:00.123456789Z " + log(received("x", LORA)))
    entries, _ = convert("", tmp_path / "1", tmp_path / "2")
    assert [entry.request for entry in entries] == [Request([2]), Request([1], lora="s, q)l")]
    assert entries[1].timestamp == pytest.approx(1_800_000_000.123, abs=0.001)


def test_tokenizing_is_no_request():
    counting = "Received request tokenize-a: params: None, lora_request: None."
    entries, _ = convert(log(details("tokenize-a"), counting) + BOTH)
    assert [entry.request for entry in entries] == [EXPECTED]


@pytest.mark.parametrize(
    ("messages", "why"),
    [
        ([received()], "VLLM_LOGGING_LEVEL=DEBUG"),
        ([details(tokens=[]), received()], "--max-log-len"),
        ([details()], "which LoRA"),
        ([details(), received()[:-9]], "cut short"),
        ([details()[:-40], received()], "cut short"),
        ([details(embeds="torch.Size([2, 4])"), received()], "embeddings"),
        ([details(), received(extra={"steer": 1})], "extra_args.steer"),
        ([details(), received(extra="{'a': <object>}")], "cannot be read"),
        ([details(), received(lora=LORA.replace("'/a'", "'/b'"))], "loaded anew"),
        ([body(messages=[{"content": [IMAGE]}]), details(), received()], "--fetch-media"),
        ([body(prompt="a")[:-2]], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_the_lines_do_not_show_is_an_unknown_writer(messages, why):
    (first, second), _ = convert(BOTH + log(*messages), status=1)
    assert first.request == EXPECTED and why in second.unknown_writer


def test_a_log_without_requests_is_not_an_empty_log():
    [entry], _ = convert(log("Starting vLLM server"), status=1)
    assert "--enable-log-requests" in entry.unknown_writer
