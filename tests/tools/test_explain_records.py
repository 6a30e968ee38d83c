"""`explain` on what a node logged: its outcomes, its ids, and its keys-only records."""

import json

import pytest
from tools.served import entries, keys_only

from keyengine import ConfigError, LogError, Request
from keyengine.explain import describe_key, explain_against
from keyengine.explain.ids import find_by_ids
from keyengine.explain.records import RecordExplainer
from support import BASE, make_engine, run_cli, write_config, write_log

P = list(range(32))
ENGINE = make_engine(chunk_size=8)


def served(name, arrived, outcome=None, **fields):
    record = {"request_id": name, "tokens": P, "started": arrived, "timestamp": arrived + 5}
    return record | {"namespace": ENGINE.namespace_id, "outcome": outcome or {}} | fields


def explained(a, b, **options):
    return RecordExplainer(ENGINE, **options).explain(*entries([a, b]))


def found(result):
    return [(cause.kind, cause.field) for cause in result.causes]


@pytest.fixture
def explain_log(tmp_path):
    def run(records, *arguments, status=0):
        log = write_log(tmp_path / "log", records)
        done = run_cli("explain", log, *arguments, "--chunk-size", 8, status=status)
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("mode", [list, lambda records: keys_only(ENGINE, records)])
def test_a_recorded_bypass_is_the_cause_even_with_nothing_to_compare(explain_log, mode):
    late = served("b", 20, {"bypass_reason": "adapter_new"}, bypassed=True)
    for records in ([served("a", 10), late], [late]):
        text = explain_log(mode(records), "--id", "b")
        assert "The cause is a bypass, of request A" in text and "(adapter_new)" in text
        assert "No keys differ" not in text


def test_a_released_log_s_mark_is_a_cause_unless_the_phase_marks_every_record(
    explain_log, tmp_path
):
    records = [{"request_id": name, "tokens": P, "lora": "x", "bypassed": True} for name in "ab"]
    legacy = write_config(tmp_path / "l", BASE | {"phase": "legacy", "legacy": {"vllm": False}})
    for config in ([], ["--config", legacy]):
        text = explain_log(records, "--id", "b", *config)
        assert text.count("would lose its lora") == 2 and "No keys differ" not in text
    native = write_config(tmp_path / "native", BASE)
    assert "No keys differ" in explain_log(records, "--id", "b", "--config", native)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"namespace": "ab" * 8}, ("namespace", "namespace id")),
        ({"layout": "cd" * 8}, ("shard", "layout")),
        ({"target": "lmcache-mp"}, ("shard", "target")),
    ],
)
def test_nodes_that_differ_share_nothing(change, cause):
    a, b = (served(name, 10, target="native") for name in "ab")
    result = explained(a, b | change)
    assert (found(result), result.shared_chunks, result.first_differing_chunk) == ([cause], 0, 0)
    assert ("write_config" in str(result)) == ("namespace" in change)
    assert (found(explained(a, b)), explained(a, b).shared_chunks) == ([], 4)


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        (served("b", 20, {"hit_tokens": 24, "hit_schema": 1}), None),
        (served("b", 20, {"hit_tokens": 8, "hit_schema": 2}), "evicted"),
        (served("b", 12), "B was still running when A arrived"),
        (served("b", 20, bypassed=True), "A read no legacy keys"),
        (served("b", 20, {"hit_tokens": 24}, lora="x"), "another request stored it"),
    ],
)
def test_what_was_loaded_is_set_against_what_is_shared(reader, words):
    of_a, _, *rest = explained(reader, served("a", 10)).notes
    assert str(reader["outcome"].get("hit_tokens", "nothing")) in of_a
    assert ("under schema" in of_a) == ("hit_schema" in reader["outcome"])
    assert [words in note for note in rest] == ([True] if words else [])


def test_the_nearest_is_one_that_stored_its_keys_where_they_are_found():
    log = [
        served("bypassed", 1, {"bypass_reason": "weights_unknown"}),
        served("elsewhere", 2, namespace="ab" * 8),
        served("stored", 3),
    ]
    for records in (log, keys_only(ENGINE, log)):
        for count, name, kinds in ((3, "stored", []), (1, "bypassed", ["bypass"])):
            nearest, result = explain_against(ENGINE, Request(P), entries(records[:count]))
            assert (nearest.request_id, [cause.kind for cause in result.causes]) == (name, kinds)


def test_a_request_that_arrived_first_and_ended_last_counts_as_earlier(explain_log):
    records = [served("short", 20), served("later", 30), served("long", 10, timestamp=99)]
    assert "B: long" in explain_log(records, "--id", "short")


IN_THE_SCHEDULER = [
    "chatcmpl-aa-0123abcd",
    "chatcmpl-job-1-0123abcd",
    "cmpl-bb-0-89abcdef",
    "cmpl-two-0-00000000",
    "cmpl-two-1-11111111",
    "0_chatcmpl-n-22222222",
    "1_chatcmpl-n-22222222",
    "resp_cc_0-33333333",
    "cmpl-fixed-0",
    "7-44444444",
    "r-1",
]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("chatcmpl-aa", 0),
        ("aa", 0),
        ("chatcmpl-job-1", 1),
        ("cmpl-bb", 2),
        ("cmpl-two-1", 4),
        ("1_chatcmpl-n-22222222", 6),
        ("resp_cc", 7),
        ("cmpl-fixed", 8),
        ("7", 9),
        ("line 6", 5),
        ("cmpl-two", "fits several"),
        ("chatcmpl-n", "fits several"),
        *((name, "no request has") for name in ("chatcmpl-job", "chatcmpl-a", "r", ".*", "")),
    ],
)
def test_the_id_that_the_client_was_given(given, wanted):
    log = entries([{"request_id": name, "tokens": P} for name in IN_THE_SCHEDULER])
    if isinstance(wanted, int):
        assert find_by_ids(log, [given]) == [log[wanted]]
    else:
        with pytest.raises(ConfigError, match=wanted):
            find_by_ids(log, [given])


def test_an_id_that_two_requests_have_is_refused_but_not_a_record_read_twice():
    assert find_by_ids(entries([served("a", 1)] * 2), ["a"])[0].line == 1
    with pytest.raises(ConfigError, match="'a' at line 1; 'a' at line 2"):
        find_by_ids(entries([served("a", 1), served("a", 2)]), ["a"])


def test_a_record_that_cannot_be_searched_is_named(tmp_path):
    log = tmp_path / "log"
    log.write_text(json.dumps(served("a", 1)) + '\n{"request_id": "b", "tokens": [1,\n')
    assert (
        "line 2: the line is not valid JSON"
        in run_cli("explain", log, "--id", "b", status=1).stderr
    )
    with pytest.raises(LogError, match=r"among 3 .* size cap"):
        find_by_ids(entries([{"dropped": 3, "gap": "size_cap"}]), ["b"])


def test_pieces_in_any_order_and_folders(tmp_path):
    (tmp_path / "logs").mkdir()
    old = write_log(tmp_path / "logs" / "z", [served("old", 10, lora="x")])
    new = write_log(tmp_path / "logs" / "a", [served("cmpl-q-0-0123abcd", 20), served("next", 30)])
    for logs in ([old, new], [new, old], [old.parent], ["--log", new, "--log", old]):
        text = run_cli("explain", *logs, "--id", "cmpl-q", "--chunk-size", 8).stdout
        assert "B: old" in text and "only B has an adapter" in text


def image(name):
    return [{"identifier": name, "offset": 17, "length": 4}]


@pytest.mark.parametrize(
    ("a", "b", "field"),
    [
        ({}, {"tokens": [*P[:19], 0, *P[20:]]}, "tokens"),
        ({"lora": {"name": "x", "start": 9}}, {}, "lora"),
        ({"cache_salt": "hunter2"}, {"cache_salt": "hunter3"}, "cache_salt"),
        ({"tags": {"t": 1}}, {}, "tags"),
        ({"mm": image("x")}, {"mm": image("y")}, "mm.identifier"),
        ({}, {"tokens": P[:20]}, "tokens"),
        ({}, {}, None),
    ],
)
def test_keys_only_records_part_at_the_same_chunk_for_the_same_kind_of_cause(a, b, field):
    whole = [served("a", 20, **a), served("b", 10, **b)]
    wanted = explained(*whole)
    keyed = keys_only(ENGINE, whole)
    unstated = RecordExplainer(make_engine(model="any"), is_stated=False)
    for pair in (keyed, [whole[0], keyed[1]]):
        for result in (explained(*pair), unstated.explain(*entries(pair))):
            assert result.first_differing_chunk == wanted.first_differing_chunk
            assert result.shared_chunks == wanted.shared_chunks
            assert [cause.field for cause in result.causes] == ([field] if field else [])
            assert [each.producer for each in result.causes] == [c.producer for c in wanted.causes]


@pytest.mark.parametrize("target", ["native", "lmcache-inprocess", "lmcache-mp"])
def test_a_name_shows_its_kv_group(target):
    engine = ENGINE.derive(target=target, kv_groups=3)
    names = engine.stored_names(engine.keys(Request(P[:8])), all_shards=True)
    assert [describe_key(name)["group"] for name in names] == [0, 1, 2]
