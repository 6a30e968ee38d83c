import gzip
import io
import json

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyengine import IdentityError, KeyEngineError, LogError, LoRA, Media, Request
from keyengine.logs import LogWriter, framing, read_log

RECORDS = [
    {
        "request_id": 'r{"1\\',
        "tokens": [1, 2],
        "mm": [{"identifier": "é}", "offset": 0, "length": 2}],
    },
    {"tokens": [3], "lora": "sql", "cache_salt": "a\u2028b", "tags": None, "extra": {}},
]
EXPECTED = [
    Request([1, 2], mm=[Media("é}", 0, 2)]),
    Request([3], lora="sql", cache_salt="a\u2028b"),
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
TEXT = "\n".join(LINES) + "\n"


def read(content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return list(read_log(io.BytesIO(data), **options))


def one(record, **options):
    [entry] = read(json.dumps(record), **options)
    return entry


@pytest.mark.parametrize("block", [3, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.rstrip(),
        "\n \n" + TEXT.replace("\n", "\n\t\n"),
        "".join(f"\ufeff{line}\n" for line in LINES),
        gzip.compress(TEXT.encode("utf-16")),
        b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
        json.dumps(RECORDS),
        "\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
    ids=lambda content: ascii(content[:8]),
)
def test_a_log_reads_the_same_however_it_was_saved(content, block, monkeypatch):
    monkeypatch.setattr(framing, "_BLOCK", block)
    assert [entry.request for entry in read(content)] == EXPECTED


@pytest.mark.parametrize("content", ["", "\n", "[]", "[\n]\n"])
def test_an_empty_log_has_no_records(content):
    assert read(content) == []


def test_vllm_s_field_names():
    record = {"prompt_token_ids": [1, 2], "mm_hashes": ["é}"]}
    assert (
        one(record | {"mm_positions": [{"offset": 0, "length": 2, "is_embed": None}]}).request
        == EXPECTED[0]
    )


def test_a_trace_s_blocks_become_tokens_of_their_own():
    tokens = one({"hash_ids": [0, 7], "input_length": 600, "output_length": 1}).request.tokens
    assert len(tokens) == 600 and len({tokens[0], tokens[511], tokens[512], tokens[599]}) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"cache_slat": "a"}, "unknown field 'cache_slat' .did you mean 'cache_salt'"),
        (
            {"lora": {"name": "a", "path": "/x"}},
            "unknown lora field 'path'.*--ignore-field 'lora.path'",
        ),
        ({"mm": [{"identifier": "a"}]}, "has no 'offset'"),
        ({"mm": ["a"]}, "mm holds 'a'"),
        ({"mm": {}}, "give a list"),
        ({"mm_hashes": ["a"]}, "1 items and mm_positions 0"),
        ({"mm_hashes": ["a"], "mm_positions": [[0, 1]]}, "an end or a length"),
        ({"prompt_token_ids": [2]}, "both 'tokens' and 'prompt_token_ids'"),
        ({"tokens": None}, "no 'tokens'"),
        ({"tokens": [1.0]}, r"tokens\[0\] is 1.0"),
        ({"tokens": "1 2"}, "of type str"),
        ({"tokens": None, "hash_ids": [1], "input_length": 600}, "takes 2 hash_ids"),
        ({"lora": 3}, "slot number"),
        ({"bypassed": "false"}, "true or false"),
        ({"timestamp": "noon"}, "ISO 8601"),
        ({"request_id": []}, "request_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused_by_name(record, message):
    with pytest.raises(KeyEngineError, match=message):
        _ = one({"tokens": [1]} | record).request


def test_fields_are_waived_one_at_a_time():
    record = {"tokens": [1], "temperature": 1, "lora": {"name": "a", "path": "/x"}}
    assert "'path'" in str(one(record, ignore_fields=["temperature", "path"]).error)
    assert one(record, ignore_fields=["temperature", "lora.path"]).request == Request([1], lora="a")


@pytest.mark.parametrize("fields", ['"lora": "a", "lora" : null', '"tags": {"t": "a", "t": null}'])
def test_a_field_given_twice_is_refused(fields):
    [entry] = read(f'{{"tokens": [1], {fields}}}')
    assert "twice; give it once" in str(entry.error)
    assert one({"tokens": [1], "cache_salt": '":":'}).error is None


def test_a_first_line_that_is_cut_to_a_brace_spoils_no_other():
    bad, *rest = read("{\n" + TEXT)
    assert bad.error and [(entry.line, entry.request) for entry in rest] == list(
        enumerate(EXPECTED, 2)
    )


@pytest.mark.parametrize(
    "moment", [1_800_000_000, 1.8e12, "2027-01-15T08:00:00", "2027-01-15T09:00+01:00"]
)
def test_timestamps(moment):
    assert one({"tokens": [], "timestamp": moment}).timestamp == 1.8e9


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"tokens": [1', "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"tokens": [], "cache_salt": "\xe9"}', "not valid UTF-8"),
        (b'{"tokens": [], "cache_salt": "\\ud800"}', "not valid JSON"),
        (b'{"extra": ' + b"[" * 90_000, "nested too deeply"),
        (b" " * 200_000 + b"{}", "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_has_its_number_and_the_rest_goes_on(line, message, monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD_CHARACTERS", 100_000)
    first, bad, last = read(b"\n".join([LINES[0].encode(), b"", line, LINES[1].encode()]))
    assert [first.request, last.request] == EXPECTED
    assert (bad.line, last.line) == (3, 4) and message in str(bad.error)


@pytest.mark.parametrize("cut", [1, 2, 9])
def test_a_truncated_array_is_not_taken_for_a_whole_one(cut):
    entries = read(json.dumps(RECORDS, indent=1)[:-cut])
    assert entries[0].request == EXPECTED[0] and isinstance(entries[-1].error, LogError)


def test_a_bad_item_of_an_array_has_its_line():
    entries = read('[\n{"tokens": [-1]},\n\n{"tokens": [1]}\n]')
    assert [(entry.line, entry.error is None) for entry in entries] == [(2, False), (4, True)]


@given(
    st.sampled_from(
        [
            TEXT.encode(),
            TEXT.encode("utf-16"),
            json.dumps(RECORDS).encode(),
            gzip.compress(TEXT.encode(), mtime=0),
        ]
    ),
    st.lists(
        st.tuples(
            st.integers(0, 200),
            st.integers(0, 3),
            st.binary(max_size=3) | st.sampled_from([b'"', b"{", b"]", b"\n"]),
        ),
        max_size=3,
    ),
)
def test_a_fuzzed_file_gives_requests_or_errors(content, edits):
    for at, removed, inserted in edits:
        content = content[:at] + inserted + content[at + removed :]
    for entry in read(content):
        assert isinstance(entry.known, Request) != isinstance(entry.error, KeyEngineError)


FIELDS = st.sampled_from(
    [
        *("tokens", "mm", "lora", "cache_salt", "tags", "request_configs", "extra", "timestamp"),
        *("request_id", "mm_hashes", "mm_positions", "hash_ids", "input_length", "identifier"),
        *("offset", "length", "name", "digest", "start", "lmcache.tag.a"),
    ]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(FIELDS, json_values, max_size=2))
def test_a_fuzzed_record_gives_a_request_or_an_error(fields):
    entry = one({"tokens": [1]} | fields)
    assert isinstance(entry.known, Request) != isinstance(entry.error, KeyEngineError)


def test_what_the_writer_writes_reads_back(tmp_path):
    path = tmp_path / "log"
    rich = Request(
        [1, 2**32 - 1],
        mm=[Media("a", 0, 1, legacy_identifier="p:a")],
        lora=LoRA("n", "d", 1),
        cache_salt="s\n",
        request_configs={"lmcache.tag.z": 1, "lmcache.tag.a": "2", "lmcache.skip_save": True},
        extra={"x": [1.5, {"y": None}]},
    )
    with LogWriter(path) as writer:
        writer.write(rich, request_id="r", bypassed=True)
        for lossy in ({"extra": {"x": b"bytes"}}, {"tags": {"t": float("inf")}}):
            with pytest.raises(LogError, match="cannot be logged"):
                writer.write(Request([1], **lossy))
    with path.open("a") as file:
        file.write('{"tokens": [cut short')
    with LogWriter(path) as writer:
        writer.write(Request([0], prompt_embeds=numpy.ones((1, 1))))
    first, torn, last = read_log(path)
    assert (first.request, first.request_id, first.bypassed) == (rich, "r", True)
    assert list(first.request.tags) == ["z", "a"] and first.timestamp <= last.timestamp
    assert torn.error and last.known == Request([0]) and path.stat().st_mode & 0o077 == 0
    with pytest.raises(IdentityError, match="prompt embeddings"):
        _ = last.request
