"""Which entries are promoted, and the reason given for each that is not."""

import time

import pytest

from keyengine import ConfigError, LoRA, Media, MigrationError, Request
from keyengine.logs import read_log
from keyengine.stores import lookup, open_store
from migrate.fleet import Deployment, contents, keys_only, plain_records, reasons
from support import write_log

P = list(range(32))


def image(identifier, offset=9, length=4):
    return {"identifier": identifier, "offset": offset, "length": length}


def test_kv_computed_on_top_of_a_wrong_hit_is_not_promoted(deploy):
    site = deploy([{"tokens": P[:16], "lora": "A"}, {"tokens": P[:24], "lora": "B"}])
    assert reasons(site.apply()) == {"ambiguous_writer": 2, "ambiguous_ancestor": 1}
    assert site.cached(site.requests[1]) == [False] * 3


def test_the_doubt_outlives_the_ancestor_s_eviction(deploy):
    site = deploy([{"tokens": P[:8], "cache_salt": "A"}, {"tokens": P}])
    store = open_store(site.url)
    store.delete(store.find(site.engine.legacy_keys(Request(P))[:1]))
    assert reasons(site.apply()) == {"ambiguous_ancestor": 3}


def test_a_bypassed_request_wrote_nothing_and_does_not_count(deploy):
    site = deploy([{"tokens": P}, {"tokens": P, "lora": "A", "bypassed": True}])
    assert site.apply().promoted.entries == 4
    assert site.cached(site.requests[1]) == [False] * 4


def test_chunks_before_an_activated_adapter_have_one_identity(deploy):
    site = deploy([{"tokens": P}, {"tokens": P, "lora": {"name": "a", "start": 16}}])
    assert reasons(site.apply()) == {"ambiguous_writer": 2}
    assert site.cached(Request(P)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("identity", "settings", "reason"),
    [
        ({"mm": [image("a")]}, {"legacy": {"schema": 0}}, "media_16_bit"),
        ({"mm": [image("uuid:1")]}, {}, "media_uuid"),
        ({"mm": [image("renderer0-mm-1-image-0")]}, {}, "media_uuid"),
        ({"mm": [image("a"), image("b", 10)]}, {}, "overlapping_media"),
        ({}, {"placeholder_token_ids": [9]}, "no_schema_2_key"),
    ],
)
def test_odd_media_costs_only_the_chunks_from_it_on(deploy, identity, settings, reason):
    site = deploy([{"tokens": P, **identity}], **settings)
    assert reasons(site.apply()) == {reason: 3}
    assert site.cached(Request(P[:8])) == [True]


def test_entries_of_writers_that_substitute_less_are_named(deploy):
    site = deploy([{"tokens": P, "mm": [image("a")]}])
    for old in (site.engine.legacy_keys(site.requests[0], 0), site.engine.legacy_keys(Request(P))):
        site.writer.write(dict.fromkeys(old[1:], b"some image's"))
    assert reasons(site.apply()) == {"media_unsubstituted": 3, "media_16_bit": 3}
    assert site.cached(site.requests[0]) == [True] * 4


@pytest.mark.parametrize("did_substitute", [False, True])
def test_text_equal_to_an_image_s_placeholders_needs_proof_of_substitution(deploy, did_substitute):
    records = [{"tokens": P}, {"tokens": P, "mm": [image("a")]}]
    site = deploy(records if did_substitute else records[:1])
    write_log(site.log, records)
    assert reasons(site.apply()) == ({} if did_substitute else {"media_unsubstituted": 3})


@pytest.mark.parametrize("other", [{"prompt_embeds": True}, {"extra": {"steering": 1}}])
def test_a_writer_that_cannot_be_keyed_spoils_its_entries(deploy, other):
    site = deploy([{"tokens": P}, {"tokens": P[:8], **other}])
    assert reasons(site.apply()) == {"no_schema_2_key": 1, "ambiguous_ancestor": 3}


@pytest.mark.parametrize(
    ("one", "other", "local_disk"),
    [("a/b", "a-SEP-b", False), ("x/SEP-y", "x-SEP/y", False), ("a/b", "a-b", True)],
)
def test_tags_that_meet_in_one_file_name_are_ambiguous(deploy, one, other, local_disk):
    records = [{"tokens": P, "tags": {"t": value}} for value in (one, other)]
    assert reasons(deploy(records, local_disk=local_disk).apply()) == {"ambiguous_writer": 4}


@pytest.mark.parametrize("is_keys_only", [False, True])
def test_tags_are_judged_as_s3_flattens_them(s3_server, tmp_path, is_keys_only):
    def tagged(first, value):
        return {"tokens": [first, *P[1:8]], "tags": {"t": value}}

    records = [tagged(0, "a/b"), tagged(0, "a_b"), tagged(1, "a/b"), tagged(2, "a_b")]
    records += [tagged(3, "a/b"), tagged(3, "a-b")]  # which only a directory would confuse
    site = Deployment(s3_server.url, tmp_path, records)
    if is_keys_only:
        write_log(site.log, keys_only(site.engine, records))
    # An unlogged "a_b" may have written what the log shows for "a/b" alone.
    assert reasons(site.apply(False, site.clean())) == {"ambiguous_writer": 1, "not_vouched": 2}
    assert reasons(site.apply()) == {"ambiguous_writer": 1}
    assert [site.cached(each) for each in site.requests] == [[False]] * 2 + [[True]] * 4


ODD_RECORDS = [
    {"tokens": P},
    {"tokens": P[:24], "lora": {"name": "a", "digest": "01", "start": 16}},
    {"tokens": [50, *P[1:]], "cache_salt": "s"},
    {"tokens": [51, *P[1:]], "tags": {"t": "x"}},
    {"tokens": [52, *P[1:]], "mm": [image("a")]},
    {"tokens": [53, *P[1:]], "mm": [image("uuid:1")]},
    {"tokens": [54, *P[1:]], "prompt_embeds": True},
    {"tokens": [55, *P[1:]], "extra": {"steering": 1}},
    {"tokens": [56, *P[1:]], "tags": {"t": "a/b"}},
    {"tokens": [56, *P[1:]], "tags": {"t": "a-SEP-b"}},
    {"tokens": [57, *P[1:]]},
    {"tokens": [57, *P[1:]], "lora": "b", "bypassed": True},
]


@pytest.mark.parametrize("is_clean", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": {"schema": 0}}, {"legacy": {"path": "mp"}, "target": "lmcache-mp"}],
    ids=str,
)
def test_a_keys_only_log_promotes_what_the_whole_one_does(deploy, settings, is_clean):
    site = deploy(ODD_RECORDS, **settings)
    engine = site.clean() if is_clean else site.engine
    planned = site.migration(engine).plan(read_log(site.log), trust_log=not is_clean)
    hidden = keys_only(engine, ODD_RECORDS)
    report = site.apply_log(hidden, trust_log=not is_clean, engine=engine)
    assert report.promoted == planned.promoted and report.promoted.entries > 2
    assert reasons(report) == reasons(planned)
    again = site.apply_log(ODD_RECORDS, trust_log=not is_clean, engine=engine)
    assert (again.already_promoted, again.withdrawn) == (planned.promoted, 0)


def test_entries_newer_than_the_log_are_skipped(deploy):
    site = deploy([{"tokens": P, "timestamp": time.time() - 60}])
    assert reasons(site.apply()) == {"newer_than_log": 4}
    write_log(site.log, [{"tokens": P, "timestamp": (time.time() + 60) * 1000}])
    assert site.apply().promoted.entries == 4


def test_clean_for_vouches_only_for_its_own_namespace_and_for_plain_requests(deploy):
    site = deploy([{"tokens": P}, {"tokens": P[::-1], "lora": "a"}])
    clean = site.engine.derive(legacy={"clean_for": site.engine.namespace_id})
    assert reasons(site.apply(False, clean.derive(revision="new"))) == {"not_vouched": 8}
    report = site.apply(False, clean)
    assert reasons(report) == {"not_vouched": 4} and site.cached(Request(P)) == [True] * 4
    assert any("the log shows some" in note for note in report.notes)


def test_adapter_names_are_mapped_to_digests(deploy):
    site = deploy([{"tokens": P, "lora": "sql"}])
    assert site.apply(lora_digests={"sql": "ab12"}).notes == []
    assert site.cached(Request(P, lora=LoRA("any", "ab12"))) == [True] * 4
    assert site.cached(Request(P, lora="sql")) == [False] * 4


def test_a_promotion_that_a_later_log_contradicts_is_withdrawn(deploy):
    site = deploy([{"tokens": P}, {"tokens": P[::-1]}])
    assert site.apply().withdrawn == site.apply().withdrawn == 0
    write_log(site.log, [{"tokens": P}, {"tokens": P[:8], "cache_salt": "a"}])
    assert site.migration().plan(read_log(site.log)).withdrawn == 4
    assert site.cached(Request(P)) == [True] * 4
    assert (site.apply().withdrawn, site.apply().withdrawn) == (4, 0)
    assert site.cached(Request(P)) + site.cached(Request(P[::-1])) == [False] * 4 + [True] * 4
    result = site.migration().verify()
    assert result.passed and result.equal == 4


def test_a_run_that_promotes_nothing_does_not_clear_the_way_for_prune(deploy):
    site = deploy([{"tokens": P}])
    site.apply(engine=site.engine.derive(legacy={"vllm": True, "pythonhashseed": "0"}))
    site.apply(trust_log=False)
    assert site.migration().status().pending
    site.migration().apply()
    assert site.migration().prune().entries == 4


def test_no_rollback_once_another_target_has_pruned_the_sources(deploy):
    site = deploy([{"tokens": P}])
    other = site.engine.derive(target="lmcache-inprocess")
    site.apply()
    site.apply(engine=other)
    site.migration(other).prune()
    with pytest.raises(MigrationError, match="only copies"):
        site.migration().rollback()


def test_segments_are_promoted_unless_they_follow_a_doubtful_one(deploy):
    records = [
        {"tokens": [1, 2, 9, 9, 3, 4]},
        {"tokens": [3, 4, 9, 1, 2]},
        {"tokens": [5], "lora": "a"},
        {"tokens": [5, 9, 6]},
    ]
    site = deploy(records, separator=[9])
    expected = {"ambiguous_writer": 1, "ambiguous_ancestor": 1, "not_in_log": 1}  # the empty one
    assert reasons(site.apply()) == expected
    assert site.cached(Request([1, 2, 9, 3, 4, 9, 6])) == [True, True, False]


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 3, "partial_chunks": True},
        {"layers": 3, "target": "lmcache-inprocess"},
        {"mla": True, "target": "lmcache-inprocess"},
        {"legacy": {"model": "/mnt/weights", "dtype": "uint8"}},
        {"kv_groups": 2, "legacy": {"path": "mp"}},
        {"kv_groups": 2, "legacy": {"path": "mp"}, "target": "lmcache-mp"},
    ],
    ids=str,
)
def test_every_rank_and_layer_is_promoted_on_every_store(any_store_url, tmp_path, settings):
    store_url = any_store_url
    records = [*plain_records(2, 2), {"tokens": P[:20], "mm": [image("a")], "cache_salt": "s"}]
    records[-1]["tokens"][0] = 99
    site = Deployment(store_url, tmp_path, records, world_size=2, **settings)
    assert reasons(site.apply()) == {}
    assert contents(store_url) == site.expected_after_apply()
    other_image = site.engine.plan(site.requests[-1].replace(mm=[Media("b", 9, 4)]))
    assert lookup(site.engine, open_store(store_url), other_image.reads).tokens == 8


def test_a_payload_is_not_given_a_name_on_lmcache_s_other_path(deploy):
    with pytest.raises(ConfigError, match="store payloads differently"):
        deploy([{"tokens": P}], target="lmcache-mp").apply()
