import json
import random
from html.parser import HTMLParser

import pytest

from keyengine._util.seen import SeenKeys
from keyengine.audit import audit, to_html
from keyengine.logs import read_log
from keyengine.stores import lookup, open_store
from migrate.fleet import Deployment
from migrate.test_real_stores import STORES, settings_of
from support import BASE, make_engine, run_cli, write_config, write_log

P = list(range(24))


def image(name, offset=8, length=8):
    return {"identifier": name, "offset": offset, "length": length}


@pytest.fixture
def audited(tmp_path):
    def run(records, switch_after=0, **settings):
        log = read_log(write_log(tmp_path / "audited", [{"tokens": P} | each for each in records]))
        return audit(
            make_engine(chunk_size=8, **settings), log, deployed=1, switch_after=switch_after
        )

    return run


@pytest.mark.parametrize("folder", STORES, ids=lambda folder: folder.name)
def test_the_counts_agree_with_the_manifests_of_real_stores(folder, tmp_path):
    log, settings = folder / "requests.jsonl", settings_of(folder)
    config = write_config(tmp_path / "config", settings | {"phase": "legacy"})
    result = json.loads(run_cli("audit", log, "--config", config, "--json", status=1).stdout)
    requests = {entry.request_id: entry.request for entry in read_log(log)}
    entries = json.loads((folder / "manifest.json").read_text())["entries"]
    shared = [entry["addressed_by"] for entry in entries if entry["addressed_by"]]
    wrong = {}
    for first, *later in ([requests[name] for name in names] for names in shared):
        for field in ("lora", "cache_salt"):
            if count := sum(getattr(each, field) != getattr(first, field) for each in later):
                wrong[field] = wrong.get(field, 0) + count
    old, current, new = result["schemas"]
    assert (current["hits"], current["causes"]) == (sum(len(names) - 1 for names in shared), wrong)
    assert old["causes"] == wrong | {"media_16_bit": 2}
    assert (new["hits"], new["wrong_hits"]) == (current["hits"] - current["wrong_hits"], 0)
    assert (
        "--deployed 1" in run_cli("audit", log, "--config", write_config(config, settings)).stderr
    )


@pytest.mark.parametrize(
    ("a", "b", "settings", "causes"),
    [
        ({"lora": "a"}, {"lora": "b"}, {}, [{"lora": 3}] * 2),
        ({}, {"lora": {"name": "b", "start": 16}}, {}, [{"lora": 1}] * 2),
        ({}, {"lora": "b", "bypassed": True}, {}, [{}] * 2),
        ({"cache_salt": "a"}, {}, {}, [{"cache_salt": 3}] * 2),
        ({"cache_salt": "a"}, {}, {"legacy": {"path": "mp"}}, [{}] * 2),
        ({"tags": {"t": "a"}}, {}, {"legacy": {"path": "mp"}}, [{"tags": 3}] * 2),
        ({"tags": {"t": "a"}}, {}, {}, [{}] * 2),
        ({"mm": [image("0x1234")]}, {"mm": [image("0x11234")]}, {}, [{"media_16_bit": 2}, {}]),
        (
            {"mm": [image("X"), image("Z")]},
            {"mm": [image("Y"), image("Z")]},
            {},
            [{"overlapping_media": 2}] * 2,
        ),
        (
            {"mm": [image("X")]},
            {"mm": [image("X")], "tokens": [*P[:9], 0, *P[10:]]},
            {},
            [{"media": 2}] * 2,
        ),
        ({}, {"tokens": P[:8] + P[:8]}, {"lookahead": 1}, [{"lookahead": 1}] * 2),
    ],
)
def test_each_cause(audited, a, b, settings, causes):
    result = audited([a, b], **settings)
    assert [each.causes for each in result.schemas] == [*causes, {}]
    for example in result.schemas[0].examples:
        assert (example.writer, example.reader) == ("line 1", "line 2")


def test_kv_computed_on_a_wrong_hit_is_wrong_for_its_own_writer_too(audited):
    result = audited([{"tokens": P[:8], "lora": "a"}, {"lora": "b"}, {"lora": "b"}])
    assert (result.schemas[1].hits, result.schemas[1].wrong_hits) == (4, 4)


def test_schema_2_is_checked_too(audited):
    class Forgetful:
        name, covers = "forgetful", ("lora",)

        def extra_keys(self, request):
            return []

    result = audited([{"lora": "a"}, {"lora": "b"}], plugins=[Forgetful()], producers=[])
    assert result.schemas[2].causes == {"lora": 3}


@pytest.mark.parametrize("with_adapters", [False, True])
def test_day_one_is_what_real_lookups_and_a_real_migration_give(audited, tmp_path, with_adapters):
    rng = random.Random(0)
    identities = [{}, {}, {"mm": [image("a")]}, {"mm": [image("b")]}]
    identities += [{"lora": "a"}] if with_adapters else []
    records = [
        {"tokens": [rng.randrange(12), *P[1 : 8 * rng.randint(1, 3)]], **rng.choice(identities)}
        for _ in range(60)
    ]
    day = audited(records, switch_after=30).day_one
    later = [entry.request for entry in read_log(write_log(tmp_path / "later", records[30:]))]

    def served(way):
        (tmp_path / way).mkdir()
        site = Deployment(tmp_path / way, tmp_path, records[:30])
        engine, store, hits = site.engine, open_store(site.url), 0
        if way == "rekey":
            site.apply()
        if way == "dual" and not with_adapters:
            engine = engine.derive(phase="dual", legacy={"clean_for": engine.namespace_id})
        for request in later:
            hits += lookup(engine, store, engine.plan(request).reads).chunks
            for name in engine.keys(request).texts():
                store.put(name, b"kv")
        return hits

    assert (day.cold, day.dual, day.rekey) == (served("cold"), served("dual"), served("rekey"))
    assert 0 < day.cold < day.rekey and bool(day.ruled_out) == with_adapters


def test_the_exit_status_follows_the_deployed_schema(tmp_path):
    records = [{"tokens": P, "mm": [image(name)]} for name in ("0x1234", "0x11234")]
    text = write_log(tmp_path / "log", records).read_text()
    for deployed, status in ((0, 1), (1, 0), (2, 0)):
        run_cli("audit", "--chunk-size", 8, "--deployed", deployed, stdin=text, status=status)
    # The default profile has a random root, which an audit does not need.
    settings = BASE | {"chunk_size": 8, "phase": "legacy", "legacy": {"schema": 0}}
    run_cli("audit", "--config", write_config(tmp_path / "c", settings), stdin=text, status=1)
    assert "line 3" in run_cli("audit", stdin=text + "{", status=1).stderr


def test_text_from_the_log_stays_text_in_the_page(audited):
    attack = '<script>alert(1)</script><img src="x" onerror="y">'
    records = [
        {"request_id": attack, "lora": "a", "cache_salt": "hunter2"},
        {"request_id": "\u202e"},
        {attack: 1},
    ]
    page, tags, text = to_html(audited(records)), set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = text.append
    parser.feed(page)
    assert "".join(text).count(attack) >= 2 and "div" in tags
    assert not tags & {"script", "img", "link", "src", "href"}
    assert "hunter2" not in page and "\u202e" not in page


def test_the_simulated_cache_is_the_same_after_it_spills():
    with SeenKeys(most_in_memory=10) as seen:
        for number in range(95):
            seen.put({bytes([number]): bytes([number] * 2)})
        assert seen.get([bytes([n]) for n in range(200)]) == {
            bytes([n]): bytes([n] * 2) for n in range(95)
        }


def test_keys_of_one_hash_stay_apart_on_disk_and_the_last_value_holds():
    class Colliding(bytes):
        def __hash__(self):
            return hash(b"a")

    with SeenKeys(most_in_memory=1) as seen:
        for value in (b"old", b"new"):
            seen.add(b"a", value)
            assert seen.find(b"a") == value
        assert seen.find(Colliding(b"b")) is None


@pytest.mark.parametrize("most_in_memory", [1, 3, 100])
def test_only_new_keys_are_added_whether_or_not_the_old_have_spilled(most_in_memory):
    with SeenKeys(most_in_memory) as seen:
        assert seen.add_new([b"a", b"b", b"a"], [b"1", b"2", b"3"]) == [b"1", b"2", b"1"]
        assert seen.add_new([b"c", b"b", b"d"], [b"4", b"5"]) == [b"4", b"2"]
        assert seen.add_new([b"a", b"c"], [b"6", b"7"]) == [b"1", b"4"]
        assert seen.find_each([b"a", b"b", b"c", b"d"]) == [b"1", b"2", b"4", None]
