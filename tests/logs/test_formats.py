"""What is read besides a plain log, and what is named and refused."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyengine import LogError
from keyengine.logs import Outcome, records
from keyengine.logs.reader import count_records
from logs.kit import ENGINE, lines, numbers_in, read, served
from support import shared_chunks

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXT = lines(*({"tokens": [number, number * 7919 % 10007]} for number in range(300))).encode()
each_compression = pytest.mark.parametrize("library", [gzip, lzma, bz2, zstd])


@each_compression
def test_a_compressed_log_is_read_with_all_its_streams(library):
    assert numbers_in(read(library.compress(TEXT) * 2)) == [*range(300)] * 2


@each_compression
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:8] + data[20:]])
def test_a_damaged_compressed_log_does_not_pass_for_whole(library, damage):
    assert "truncated or damaged" in str(read(damage(library.compress(TEXT)))[-1].error)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log", TEXT)
    return buffer.getvalue()


VLLM_LINE = "(APIServer pid=1) INFO 01-15 08:00:00 [logger.py:49] Received request a: params: None."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{VLLM_LINE}\nTraceback:\n" * 9, "vLLM's own log.*keyengine convert FILE`"),
        (lines({"message": "Started", "levelname": "INFO"}) * 9, "vLLM's own log"),
        (
            lines({"custom_id": "a", "url": "/v1/completions", "body": {}}) * 9,
            "batch file.*--render",
        ),
        (lines({"custom_id": "a", "response": {}}) * 9, "output of an OpenAI batch.*input file"),
        (lines({"model": "m", "messages": []}) * 9, "request bodies.*--render"),
        (lines({"seq_len": 9, "chunk_hashes": ["0x1"]}) * 9, "lookup-hash log.*no tokens"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "1,2,3\n" * 9, "lengths alone"),
        (zipped(), "zip archive; unpack it"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_another_format_gets_one_message(content, message):
    [entry] = read(content)
    with pytest.raises(LogError, match=message):
        _ = entry.request


def test_another_format_hides_no_record_beside_it():
    entries = read(f'{VLLM_LINE}\n{{"tokens": [1]}}\n{{"tokens": [\n{{"tokens": [], "prompt": ""}}')
    assert [entry.is_unreadable for entry in entries] == [True, False, True, True]
    assert "unknown field 'prompt'" in str(entries[-1].error)


def keys_of(entries, chunk_size):
    engine = ENGINE.derive(chunk_size=chunk_size, partial_chunks=True)
    return [engine.keys(entry.request) for entry in entries]


@pytest.mark.parametrize("size", [1, 16, 64, 512, 2048])
@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [2**63, -5, "a", "b"]])
def test_a_trace_shows_its_block_size(size, ids):
    first, second, third, fourth = ids
    length = 2 * size + (size + 1) // 2
    trace = [
        {"input_length": length, "hash_ids": [first, second, last]} for last in (third, fourth)
    ]
    left, right = keys_of(read(lines(*trace)), size)
    assert (len(left), shared_chunks(left, right)) == (3, 2)


def test_a_record_that_contradicts_its_trace_s_block_size_is_refused():
    trace = lines(*({"input_length": length, "hash_ids": [1, 2]} for length in (32, 200)))
    assert "takes 13 hash_ids of 16 tokens" in str(read(trace)[1].error)


@pytest.mark.parametrize("stated", [{"block_size": 100}, {}])
def test_a_stated_block_size_may_be_any_and_the_tail_may_lack_an_id(stated):
    trace = [{"input_length": 250, "hash_ids": [1, 2], "timestamp": at} | stated for at in (1, 2)]
    left, right = keys_of(read(lines(*trace), block_size=None if stated else 100), 50)
    assert (len(left), shared_chunks(left, right)) == (5, 4)


def conversation(name, scope):
    def turn(time, ids, model="m"):
        return {"t": time, "type": "n", "model": model, "in": 64 * len(ids), "hash_ids": ids}

    subagent = {"t": 1, "type": "subagent", "requests": [turn(1, [1, 9]), turn(3, [1], "small")]}
    turns = [turn(0, [1, 2]), subagent, turn(2, [1, 2, 3])]
    return {"id": name, "block_size": 64, "hash_id_scope": scope, "requests": turns}


@pytest.mark.parametrize(("scope", "across"), [("local", 0), ("global", 2)])
def test_conversations_share_blocks_within_their_scope_and_model(scope, across):
    text = lines(conversation("a", scope), conversation("b", scope))
    entries = read(text)
    assert count_records(io.BytesIO(text.encode())) == len(entries) == 8
    first, *others = keys_of(entries[:5], 64)
    assert [shared_chunks(first, other) for other in others] == [1, 2, 0, across]


@pytest.mark.parametrize(
    ("record", "field", "message"),
    [
        ({"dropped": 3, "gap": "queue_full"}, "gap", "3 record.s. are missing.*did not keep up"),
        ({"unknown_writer": "cut\x1b"}, "unknown_writer", r"tokens are unknown: cut\\x1b"),
        (json.loads(served(1).line({}, keys_only=True)), "keyed", "keys only"),
    ],
    ids=["gap", "unknown", "keyed"],
)
def test_a_record_without_a_request_is_sound_and_fails_closed(record, field, message):
    [entry, mixed] = read(lines(record, record | {"tokens": [1]}))
    assert getattr(entry, field) and entry.known is None and not entry.is_unreadable
    with pytest.raises(LogError, match=message):
        _ = entry.request
    assert mixed.is_unreadable


def test_a_record_says_what_happened():
    outcome = Outcome(16, 1, "suspect_prefix")
    [entry] = read(served(1)._replace(outcome=outcome).line({"started": 5.0}, keys_only=False))
    assert (entry.outcome, entry.started, entry.target) == (outcome, 5.0, "native")
    assert (entry.namespace, entry.layout) == (ENGINE.namespace_id, ENGINE.scope.layout)


FIELDS = st.sampled_from(
    [
        *('"tokens":[1,2]', '"tokens": [ ]', '"tokens":[1,-2]', '"tokens":[[1]]', '"tokens":[1.0]'),
        *('"cache_salt":"a:b"', '"cache_salt":null', '"cache_salt":"\\u003a"', '"cache_salt":""'),
        *('"lora":"a"', '"lora":{"name":"a","name":"b"}', '"lora":{"digest":"d","start":1}'),
        *('"tags":{"tokens":[3]}', '"tags":{"a":1,"a":2}', '"tags":{"a":1.0,"b":null}'),
        *('"mm":[{"identifier":"c:d","offset":0,"length":1}]', '"mm":[{"identifier":"c"}]'),
        *('"timestamp":5', '"timestamp":1.8e12', '"bypassed":true', '"bypassed":false'),
        *('"request_id":"\\"tokens\\":[4]"', '"request_id":7', '"request_id":true', '"x":1'),
        *('"lora":null', '"lora":{"name":"a","digest":null}', '"bypassed":null', '"mm":null'),
        *('"outcome":{"hit_tokens":8}', '"namespace":"n"', '"prompt_embeds":true'),
    ]
)


@given(st.permutations(range(4)), st.lists(FIELDS, min_size=3, max_size=3))
def test_the_quick_reader_agrees_with_the_careful_one(order, fields):
    for count in (2, 3, 4):
        chosen = [['"tokens":[5]', *fields][at] for at in order[:count]]
        text = "{" + ",".join(chosen) + "}"
        [quick] = read(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(records, "plain_entry", lambda *_: None)
            [careful] = read(text)
        assert quick == careful if careful.error is None else repr(quick) == repr(careful)
