"""An audit of logs as fleets have them: in pieces, with keys only, with gaps and bypasses."""

import itertools
import json
import os
import random
from functools import partial

import msgspec
import pytest
from tools.served import entries, keys_only

from keyengine import ExtraKey, LoRA, Media, Request
from keyengine._util.seen import SeenKeys
from keyengine.audit import audit, replay, to_html
from keyengine.logs.footprint import Footprinter
from support import BASE, make_engine, run_cli, write_config, write_log

P = list(range(24))
SETTINGS = {"chunk_size": 8, "phase": "legacy", "legacy": {"vllm": False}}
ENGINE = make_engine(**SETTINGS)
PLAIN = {"tokens": P}
BYPASSED = {"tokens": P, "lora": "a", "bypassed": True}


def audited(records, engine=ENGINE, deployed=1, switch_after=0, **options):
    return audit(engine, entries(records), deployed=deployed, switch_after=switch_after, **options)


def traffic(rng, count=40):
    """Few tokens and identities, so that requests meet, and a 16-bit fill can equal real tokens."""
    media = [
        {"identifier": name, "offset": offset, "length": 4}
        for name in ("0x0", "0x10000")
        for offset in (2, 5)
    ]
    fields = {
        "lora": ["a", {"name": "b", "start": 8}],
        "cache_salt": ["hunter2", "a/b"],
        "tags": [{"t": 1}, {"t": "1"}],
        "mm": [*([item] for item in media), media[::3]],
        "bypassed": [True],
    }
    return [
        {"tokens": [int(rng.random() < 0.03) for _ in range(rng.choice([3, 9, 17, 150]))]}
        | {name: rng.choice(values) for name, values in fields.items() if rng.random() < 0.15}
        | {"request_id": f"r{number}", "timestamp": 1000 + number}
        for number in range(count)
    ]


def chunk_by_chunk(engine, log, schema, *, as_stock=False):
    """Hits and wrong hits from LMCache's real keys. A schema 2 key says whose KV a chunk is."""
    cache, hits, wrong = {}, 0, 0
    for entry in log:
        own = engine.keys(entry.request).texts()
        if schema < 2 and entry.bypassed and not as_stock:
            continue
        is_sound = True
        names = own if schema == 2 else engine.legacy_keys(entry.request, schema)
        for name, owner in zip(names, own, strict=True):
            if name in cache:
                hits += 1
                wrong += cache[name] != owner
                is_sound &= cache[name] == owner
            else:
                cache[name] = owner if is_sound else None
    return hits, wrong


@pytest.mark.parametrize("seed", range(12))
def test_the_counts_are_those_of_a_cache_of_single_chunks_also_on_disk(seed, monkeypatch):
    monkeypatch.setattr(replay, "SeenKeys", partial(SeenKeys, most_in_memory=25))
    engine = ENGINE.derive(chunk_size=2, partial_chunks=seed % 3 == 0)
    log = entries(traffic(random.Random(seed)))
    result = audit(engine, log, deployed=seed % 2, switch_after=20)
    for each in result.schemas:
        assert (each.hits, each.wrong_hits) == chunk_by_chunk(engine, log, each.schema)
    stock = result.as_stock
    assert (stock.hits, stock.wrong_hits) == chunk_by_chunk(engine, log, seed % 2, as_stock=True)
    assert result.wrong_hits > 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": {"path": "mp", "algorithm": "blake3"}},
        {"legacy": {"schema": 0}, "partial_chunks": True},
        {"lookahead": 1},
        {"hash": "xxh3_128", "trusted_clients": True},
    ],
)
def test_a_keys_only_log_gives_the_same_audit_alone_or_mixed(settings):
    engine = ENGINE.derive(chunk_size=2, **settings)
    whole = traffic(random.Random(1), 80)
    whole.append({"tokens": P, "mm": [{"identifier": "uuid:1", "offset": 9, "length": 1}]})
    keyed = keys_only(engine, whole)
    mixed = [pair[at % 2] for at, pair in enumerate(zip(whole, keyed, strict=True))]
    wanted, *others = (audited(log, engine, switch_after=40) for log in (whole, keyed, mixed))
    assert wanted.wrong_hits and wanted.refused == {"untrusted_uuid": 1}
    for result in others:
        assert msgspec.structs.replace(result, errors=wanted.errors) == wanted
    assert "hunter2" not in json.dumps(keyed)


def test_the_command_takes_a_keys_only_log_s_settings_from_it(tmp_path):
    node = ENGINE.derive(chunk_size=4, legacy={"path": "mp", "algorithm": "blake3"})
    served = {"namespace": node.namespace_id, "target": "lmcache-mp"}
    whole = [record | served for record in traffic(random.Random(2))]
    keyed = write_log(tmp_path / "keyed", keys_only(node, whole))
    wanted = run_cli("audit", write_log(tmp_path / "whole", whole), "--chunk-size", 4, status=1)
    assert run_cli("audit", keyed, status=1).stdout == wanted.stdout
    assert "cache salt" not in wanted.stdout
    assert "chunk_size = 4" in run_cli("audit", keyed, "--chunk-size", 8, status=1).stderr
    assert "give the config" in run_cli("audit", keyed, tmp_path / "whole", status=1).stderr


def test_the_bytes_of_a_footprint_never_change():
    request = Request(P[:12], [Media("x", 1, 2)], LoRA("a"), "s", tags={"t": 1})
    footprint = Footprinter(ENGINE.derive(lookahead=1)).of(request)
    assert json.loads(msgspec.json.encode(footprint)) == {
        "settings": ["4edf992c89ae7bcf", 8, 1, "inprocess", 1],
        "token_count": 12,
        "keys": "Kw9GHR4LRFyX3e2Wuy9Cuw==",
        "tokens": "T843JpvAcGwqM/r81yFi4Q==",
        "legacy_chunks": 1,
        "tenant": "70e653f2ba6d4d270b309ee3",
        "legacy_suffix": "XOhhTuqONmo=",
        "substituted": ["QB1DlVYmhrK2+UF0Wpmigg==", "ahVDfDvVgGp/F8t2S5WBWQ=="],
        "ahead": "/U6xiZOBsBPkQN6wwCcFpQ==",
        "facts": [
            [0, "cache_salt", "VN0KJ/fEtxU="],
            [0, "lora", "fYriJXWKZvA="],
            [0, "tags", "Y3Nnvmsn9OQ="],
            [1, "media_ids", "Jyg/cMcF13E="],
            [1, "media_spans", "VAh1bZzoDp4="],
        ],
        "lost": "lora",
    }


def test_a_footprint_shows_nothing_of_a_tail_that_has_no_key():
    footprinter = Footprinter(ENGINE)
    assert footprinter.of(Request([*P, 1, 2])) == footprinter.of(Request([*P, 3, 4]))


def test_a_damaged_footprint_is_refused():
    [record] = keys_only(ENGINE, [PLAIN])
    record["keyed"]["footprint"]["legacy_chunks"] = 4
    assert audited([record]).refused == {"log": 1}


def test_pieces_in_any_order_give_the_audit_of_the_whole(tmp_path):
    records = traffic(random.Random(3), 60)
    (tmp_path / "logs").mkdir()
    parts = {"z": records[:30:2], "a": records[30::2], "other-node": records[1::2]}
    pieces = [write_log(tmp_path / "logs" / name, part) for name, part in parts.items()]

    def counts(*arguments):
        done = run_cli("audit", *arguments, "--chunk-size", 2, "--json", status=1)
        result = json.loads(done.stdout)
        for each in (*result["schemas"], result["as_stock"]):
            each["examples"] = [pair["reader"].split(",")[0] for pair in each["examples"]]
        return result

    wanted = counts(write_log(tmp_path / "whole", records))
    for a, b, c in itertools.islice(itertools.permutations(pieces), 0, None, 2):
        assert counts(a, "--log", b, "--log", c) == wanted
    assert counts("--log", tmp_path / "logs", pieces[0]) == wanted


@pytest.mark.parametrize("records", [[BYPASSED, PLAIN], [PLAIN, BYPASSED]])
def test_a_bypassed_request_shows_what_stock_nodes_served(records, tmp_path):
    result = audited(records, switch_after=1)
    assert (result.wrong_hits, result.as_stock.causes) == (0, {"lora": 3})
    assert result.bypassed == {"lora": 1} and result.day_one.ruled_out == 1
    assert "clean_for" in to_html(result)
    done = run_cli("audit", write_log(tmp_path / "log", records), "--chunk-size", 8, status=1)
    assert "warning: 1 request(s) (lora 1) bypassed" in done.stderr
    assert "3 wrong chunks to this traffic on stock nodes" in done.stdout


def test_a_bypass_that_met_no_other_request_warns_and_a_harmless_one_does_not():
    hidden = PLAIN | {"bypassed": True, "outcome": {"bypass_reason": "refused_field"}}
    for record, reason in ((BYPASSED | {"tokens": P[::-1]}, "lora"), (hidden, "refused_field")):
        result = audited([PLAIN, PLAIN, record], switch_after=1)
        assert result.is_clean and reason in result.warnings[0]
        assert "no wrong chunk" not in result.verdict()
        assert result.day_one.dual == result.day_one.cold
    pooled = hidden | {"outcome": {"bypass_reason": "whole_prompt"}}
    for record in (pooled, PLAIN | {"bypassed": True}, BYPASSED | {"tokens": [1]}):
        result = audited([PLAIN, PLAIN, record], switch_after=1)
        assert result.is_clean and not result.warnings and "no wrong chunk" in result.verdict()
        assert result.day_one.dual > result.day_one.cold


def test_a_lora_after_the_switch_is_not_hidden_by_a_dual_row_that_looks_safe():
    result = audited([PLAIN, {"tokens": P[::-1], "lora": "a"}], switch_after=1)
    assert not result.day_one.ruled_out and "clean_for is untrue" in result.warnings[0]


def numbered(number):
    return PLAIN | {"writer": {"id": "w", "number": number, "complete_until": 1.0}}


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "holds no request"),
        ([{"tokens": [1]}], "no request fills a chunk"),
        ([PLAIN, {"dropped": 7, "gap": "queue_full"}], "at least 7 request(s) are missing"),
        ([numbered(1), numbered(4)], "at least 2 request(s) are missing"),
        ([PLAIN, {"unknown_writer": "no tokens"}], "1 request(s) could not be checked"),
        ([PLAIN, PLAIN | {"prompt_embeds": True}], "1 request(s) could not be checked"),
    ],
)
def test_what_was_not_checked_is_not_clean(records, words, tmp_path):
    page = tmp_path / "page.html"
    log = write_log(tmp_path / "log", records)
    done = run_cli("audit", log, "--chunk-size", 8, "--html", page, status=1)
    for text in (done.stdout, page.read_text()):
        assert words in text and "no wrong chunk" not in text


def test_the_latest_piece_of_a_live_log_is_clean_with_a_warning(tmp_path):
    log = write_log(tmp_path / "log", [numbered(5), numbered(6)])
    assert "4 earlier record(s)" in run_cli("audit", log, "--chunk-size", 8).stderr


def test_a_namespace_that_is_not_the_config_s_or_the_log_s_first_is_refused(tmp_path):
    own, other = (PLAIN | {"namespace": name} for name in (ENGINE.namespace_id, "ab" * 8))
    assert audited([own, PLAIN, own]).is_clean
    assert audited([PLAIN, other, other], any_namespace=True).is_clean
    for records in ([own, other], [other, own]):
        assert audited(records, any_namespace=True).refused == {"other_namespace": 1}
    config = write_config(tmp_path / "config", BASE | SETTINGS)
    done = run_cli("audit", write_log(tmp_path / "log", [other] * 30), "--config", config, status=1)
    assert done.stderr.count("ab" * 8) == done.stderr.count(ENGINE.namespace_id) == 1


def test_the_page_overwrites_no_input_and_no_log(tmp_path):
    (tmp_path / "logs").mkdir()
    log = write_log(tmp_path / "logs" / "log", [PLAIN])
    unread = write_log(tmp_path / "unread", [PLAIN])
    config = write_config(tmp_path / "config", BASE | SETTINGS)
    (tmp_path / "soft").symlink_to(log)
    os.link(config, tmp_path / "hard")
    before = [path.read_text() for path in (log, unread, config)]
    for name in (log, "soft", "hard", "unread", "logs", "missing/page"):
        arguments = ["--log", "logs", "--config", config, "--html", name]
        assert "--html" in run_cli("audit", *arguments, status=2, cwd=tmp_path).stderr
    assert [path.read_text() for path in (log, unread, config)] == before
    for _ in range(2):
        run_cli("audit", log, "--config", config, "--html", tmp_path / "page")


class Steering:
    name, covers = "steering", ("extra.steering",)

    def __init__(self, make):
        self._make = make

    def extra_keys(self, request):
        steering = request.extra.get("steering")
        return [] if steering is None else self._make(steering)


def honest(steering):
    return [ExtraKey([steering["vector"], float(steering["scale"])], 8)]


@pytest.mark.parametrize(
    ("make", "other", "hits", "wrong"),
    [
        (lambda steering: [], {"vector": "b", "scale": 2}, 3, 3),
        (lambda steering: [], None, 3, 3),
        (lambda steering: [ExtraKey(steering["vector"], 8)], {"vector": "a", "scale": 3}, 3, 2),
        (honest, {"vector": "a", "scale": 3}, 1, 0),
        (honest, {"scale": 2.0, "vector": "a"}, 3, 0),
        (honest, None, 1, 0),
    ],
)
def test_a_plugin_that_drops_its_own_field_is_caught(make, other, hits, wrong):
    engine = make_engine(chunk_size=8, plugins=[Steering(make)])
    records = [PLAIN | {"extra": {"steering": it}} for it in ({"vector": "a", "scale": 2}, other)]
    for log in (records, records[::-1], keys_only(engine, records)):
        result = audited(log, engine, deployed=2).schemas[2]
        assert (result.hits, result.causes) == (hits, {"plugin": wrong} if wrong else {})


def test_a_placeholder_outside_media_is_refused_under_an_identity_seen_before():
    engine = ENGINE.derive(placeholder_token_ids=[99])
    assert audited([PLAIN, {"tokens": [*P, 99]}], engine).refused == {"placeholder": 1}


def test_a_trace_of_small_blocks(tmp_path):
    trace = [{"input_length": 40, "hash_ids": [0, 1, last]} for last in (2, 3)]
    log = write_log(tmp_path / "trace", trace)
    done = run_cli("audit", log, "--block-size", 16, "--chunk-size", 16, "--json")
    assert [each["hits"] for each in json.loads(done.stdout)["schemas"]] == [2, 2, 2]
