"""What a log once showed holds in every later run."""

import itertools
import json
import shutil
import zlib
from pathlib import Path

import pytest

from keyengine import LoRA, MigrationError, Request
from keyengine.migration import findings
from keyengine.stores import open_store
from keyengine.stores.directory import DirectoryStore
from migrate.fleet import Deployment, as_log, contents, reasons, warnings

P = list(range(24))
ACME, GLOBEX = ({"tokens": P, "cache_salt": salt} for salt in ("acme", "globex"))
OTHER = {"tokens": P[::-1]}


def promoted(site):
    return [name for name in contents(site.url) if name.startswith("ke2")]


@pytest.mark.parametrize("rolls_back", [False, True])
def test_logs_applied_one_by_one_never_give_an_entry_to_another_tenant(
    any_store_url, tmp_path, rolls_back
):
    site = Deployment(any_store_url, tmp_path, [ACME])
    assert site.apply().promoted.entries == 3
    if rolls_back:
        site.migration().rollback()
    report = site.apply_log([GLOBEX])
    assert (report.withdrawn, reasons(report)) == (0 if rolls_back else 3, {"ambiguous_writer": 3})
    assert ("may have been served" in warnings(report)) != rolls_back
    site.migration().rollback()
    assert reasons(site.apply_log([ACME])) == {"ambiguous_writer": 3} and not promoted(site)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("in_memory", [4, 10**6], ids=["on disk", "in memory"])
def test_pieces_in_any_order_end_as_the_whole_log_does(deploy, monkeypatch, order, in_memory):
    monkeypatch.setattr(findings, "_MOST_IN_MEMORY", in_memory)
    pieces = [[ACME | {"tokens": P[:8]}], [GLOBEX, OTHER], [OTHER]]
    site = deploy([record for piece in pieces for record in piece])
    site.evict(Request(P), slice(1))  # so that only the logs connect the two tenants
    for index in order:
        site.apply_log(pieces[index])
    assert sorted(promoted(site)) == sorted(site.engine.keys(Request(P[::-1])).texts())


def test_an_unvouched_run_under_another_target_counts_too(deploy):
    site = deploy([ACME])
    site.apply(trust_log=False, engine=site.engine.derive(target="lmcache-inprocess"))
    assert reasons(site.apply_log([GLOBEX])) == {"ambiguous_writer": 3}


def test_a_plan_and_a_repeated_log_add_no_record(deploy):
    site = deploy([ACME])
    store = open_store(site.url)
    site.migration().plan(as_log([GLOBEX]), trust_log=True)
    assert site.apply().promoted.entries == 3
    before = store.record_names()
    site.apply()
    assert store.record_names() == before
    assert not any(b"acme" in store.read_record(name) for name in before)


def test_a_corrected_digest_map_or_namespace_is_no_ambiguity(deploy):
    site = deploy([{"tokens": P, "lora": "sql"}])
    site.apply(engine=site.engine.derive(revision="typo"))
    assert site.apply().promoted.entries == 3
    report = site.apply(lora_digests={"sql": "ab12"})
    assert (report.withdrawn, report.promoted.entries) == (3, 3)
    assert site.apply(lora_digests={"sql": "ab12"}).withdrawn == 0
    assert site.cached(Request(P, lora=LoRA("sql", "ab12"))) == [True] * 3
    assert site.cached(Request(P, lora="sql")) == [False] * 3


def test_two_versions_of_an_adapter_are(deploy):
    first, second = ({"tokens": P, "lora": {"name": "sql", "digest": each}} for each in "12")
    site = deploy([first])
    site.apply()
    assert reasons(site.apply_log([second])) == {"ambiguous_writer": 3} and not promoted(site)


def as_the_first_release_left_it(site):
    """It kept the journal and the state, in today's format, and nothing else."""
    store = open_store(site.url)
    for name in store.record_names():
        if not name.startswith(("journal-", "state")):
            store.write_record(name, None)


def test_the_first_release_s_journal_is_evidence(deploy):
    site = deploy([ACME])
    site.apply()
    as_the_first_release_left_it(site)
    assert site.apply_log([GLOBEX]).withdrawn == 3
    site.migration().rollback()
    assert reasons(site.apply()) == {"ambiguous_writer": 3} and not promoted(site)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_what_the_first_release_withdrew_and_gave_away_is_withdrawn_again(deploy, rolls_back):
    site = deploy([GLOBEX])
    site.apply()
    as_the_first_release_left_it(site)
    store = open_store(site.url)
    page, _ = store.record_names()
    legacy = site.engine.legacy_keys(Request(P))
    targets = site.engine.keys(Request(P, cache_salt="acme")).texts()
    struck = [[old, ".data", "", new, ""] for old, new in zip(legacy, targets, strict=True)]
    store.write_record(f"{page[:-1]}1", zlib.compress(json.dumps(struck).encode()))
    if rolls_back:
        site.migration().rollback()
    assert reasons(site.apply()) == {"ambiguous_writer": 3} and not promoted(site)


def test_a_withdrawal_needs_neither_the_source_nor_the_file_s_old_time(deploy, tmp_path):
    site = deploy([GLOBEX])
    site.apply()
    site.migration().prune()
    site.url = shutil.copytree(site.url, tmp_path / "moved", copy_function=shutil.copy)
    assert site.apply_log([ACME]).withdrawn == 3 and not promoted(site)


def test_a_withdrawal_that_fails_is_reported_and_tried_again(deploy, monkeypatch):
    site = deploy([ACME])
    site.apply()
    with monkeypatch.context() as patch:
        patch.setattr(DirectoryStore, "delete", lambda store, entries: None)
        with pytest.raises(MigrationError, match="3 promoted entries may be wrong hits"):
            site.apply_log([GLOBEX])
    assert not site.migration().verify().passed
    assert site.migration().apply().withdrawn == 3 and not promoted(site)


BYPASSED = {"tokens": P[:16], "lora": "A", "bypassed": True}


@pytest.mark.parametrize("trust_log", [False, True])
def test_under_clean_for_a_bypassed_request_stands_for_stock_traffic(deploy, trust_log):
    site = deploy([{"tokens": P}, OTHER, BYPASSED])
    report = site.apply(trust_log, site.clean())
    assert reasons(report) == {"bypassed_writer": 2, "ambiguous_ancestor": 1}
    assert "the log shows some" in warnings(report) and "bypassed" in warnings(report)
    assert site.cached(Request(P[::-1])) == [True] * 3
    later = site.apply_log([{"tokens": P}], engine=site.clean())
    assert later.promoted.entries == 0 and "an earlier log showed" in warnings(later)


@pytest.mark.parametrize("is_still_declared", [False, True])
def test_it_withdraws_what_clean_for_promoted_earlier(deploy, is_still_declared):
    site = deploy([{"tokens": P}])
    site.apply(False, site.clean())
    engine = site.clean() if is_still_declared else None
    assert site.apply_log([BYPASSED], trust_log=False, engine=engine).withdrawn == 3


@pytest.mark.parametrize(
    ("record", "left"),
    [
        ({}, 0),
        ({"outcome": {"bypass_reason": "whole_prompt"}}, 0),
        ({"lora": {"name": "A", "start": 16}}, 1),
        ({"outcome": {"bypass_reason": "refused_field"}}, 3),
        ({"prompt_embeds": True}, 3),
    ],
    ids=str,
)
def test_it_costs_only_the_chunks_whose_kv_it_may_change(deploy, record, left):
    site = deploy([{"tokens": P}, {"tokens": P, "bypassed": True, **record}])
    assert site.apply(False, site.clean()).promoted.entries == 3 - left


def test_stamping_after_a_trusted_log_withdraws_nothing(deploy):
    site = deploy([{"tokens": P}, BYPASSED])
    assert site.apply().promoted.entries == 3
    assert site.migration().apply().withdrawn == 0


@pytest.mark.parametrize("content", [None, b"junk"], ids=["lost", "damaged"])
def test_lost_evidence_is_reported(deploy, content):
    site = deploy([ACME])
    site.apply()
    store = open_store(site.url)
    store.write_record(store.record_names()[0], content)
    with pytest.raises(MigrationError, match="what an earlier log showed"):
        site.apply_log([GLOBEX])


def test_the_evidence_of_format_1_still_opens(deploy):
    """It stands for all stores that have such records, so never edit it."""
    site = deploy([GLOBEX, OTHER])
    saved = json.loads(Path(__file__).with_name("evidence-format-1.json").read_text())
    for name, content in saved.items():
        open_store(site.url).write_record(name, bytes.fromhex(content))
    report = site.apply()
    assert (reasons(report), report.promoted.entries) == ({"ambiguous_writer": 3}, 3)
