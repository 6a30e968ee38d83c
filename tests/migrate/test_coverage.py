"""A log's word holds only for the time that it covers, and only for its own nodes."""

import json
import time

import pytest

from keyengine import ConfigError, MigrationError, Request
from keyengine.logs import Outcome
from keyengine.logs.engine_log import EngineLog
from keyengine.logs.served import Served
from keyengine.stores import open_store
from migrate.fleet import Deployment, as_log, contents, reasons, warnings
from support import run_cli, write_log

P, Q = list(range(24)), list(range(100, 124))
T = 1_700_000_000
HOUR = 3600


def served(tokens, at, **fields):
    return {"tokens": tokens, "started": T + at, "timestamp": T + at + 10, **fields}


@pytest.fixture
def site(deploy):
    """P was written at T, and Q a day later."""
    site = deploy([served(P, 0), served(Q, 24 * HOUR)])
    site.set_time(Request(P), T + 1)
    site.set_time(Request(Q), T + 24 * HOUR + 1)
    return site


def test_entries_within_the_log_s_time_are_promoted_without_a_warning(site):
    report = site.apply()
    assert (report.promoted.entries, report.notes, report.undated) == (6, [], 0)


def test_an_entry_older_than_the_log_is_not_promoted_nor_is_what_follows_it(site):
    site.set_time(Request(P), T - 30, slice(1))
    report = site.apply()
    assert reasons(report) == {"older_than_log": 3} and "before this log" in warnings(report)
    site.evict(Request(P), slice(1))
    assert reasons(site.apply()) == {"older_than_log": 2}
    assert site.apply_log([served(P[:8], -35), served(P, 0)]).promoted.entries == 2


def test_an_entry_older_than_every_request_for_it_has_another_writer(site):
    site.set_time(Request(Q), T + HOUR)  # by a node or in a file that the log lacks
    assert reasons(site.apply()) == {"older_than_log": 3}


def test_an_entry_that_no_request_addressed_is_remembered(site):
    site.set_time(Request(Q), T + 2)
    assert reasons(site.apply_log([served(P, 0)])) == {"not_in_log": 3}
    site.evict(Request(Q), slice(1))
    site.set_time(Request(Q), T + 61, slice(1, None))
    assert reasons(site.apply_log([served(Q, 60)])) == {"older_than_log": 2, "not_in_log": 3}


def test_an_untimed_log_counts_beside_a_node_s(site):
    report = site.apply_log([{"tokens": P}, served(Q, 24 * HOUR)])
    assert (report.promoted.entries, report.undated) == (6, 3)


def test_the_time_of_an_unknown_writer_is_not_remembered_as_covered(site):
    site.set_time(Request(P), T + HOUR)
    unknown = {"unknown_writer": "cut short", "timestamp": T + HOUR}
    site.apply_log([served(P, 0), unknown, served(Q, 24 * HOUR)])
    assert reasons(site.apply_log([served(P, 25 * HOUR)]))["log_gap"] == 3


def test_clean_for_still_vouches_for_it(site):
    site.set_time(Request(P), T - HOUR)
    assert site.apply(engine=site.clean()).promoted.entries == 6


@pytest.mark.parametrize(("before", "left", "undated"), [(100, 0, 3), (600, 3, 0)])
def test_a_record_with_only_its_end_gets_two_minutes(site, before, left, undated):
    report = site.apply_log([{"tokens": P, "timestamp": T + before}])
    assert (reasons(report).get("older_than_log", 0), report.undated) == (left, undated)


def test_s3_knows_an_entry_s_age(s3_server, tmp_path):
    site = Deployment(s3_server.url, tmp_path, [{"tokens": P}])
    now = time.time() - T
    assert reasons(site.apply_log([served(P, now + 60)])) == {"older_than_log": 3}
    assert reasons(site.apply_log([served(P, now - 60), served(Q, now)])) == {}


def test_a_hit_on_what_no_logged_request_wrote_shows_an_older_entry(redis_server, tmp_path):
    site = Deployment(redis_server.url, tmp_path, [{"tokens": P}, {"tokens": Q}])
    hit = {"outcome": {"hit_tokens": 8, "hit_schema": 1}}
    miss = {"outcome": {}}
    log = [served(P, 0, **hit), served(P, 60, **miss), served(Q, 60, **hit), served(Q, 0, **miss)]
    assert reasons(site.apply_log(log)) == {"older_than_log": 3}
    assert site.cached(Request(P)) + site.cached(Request(Q)) == [False] * 3 + [True] * 3


def test_a_store_without_times_gets_a_warning(redis_server, tmp_path):
    site = Deployment(redis_server.url, tmp_path, [served(P, 0)])
    assert "3 entries were written after" in run_cli(*site.arguments("plan")).stderr
    report = site.apply_log([served(P, 0), served(P, 1, lora="A", bypassed=True)])
    assert "bypassed the cache address 3 entries" in warnings(report)


def test_a_missing_file_between_two_others_is_noticed(site, tmp_path):
    site.set_time(Request(P), T + 12 * HOUR)
    write_log(site.log, [served(P, 0)])
    later = write_log(tmp_path / "later", [served(Q, 24 * HOUR)])
    report = json.loads(run_cli(*site.arguments("apply"), "--log", later, "--json").stdout)
    assert (list(report["skipped"]), report["promoted"]["entries"]) == (["log_gap"], 3)


LOSSES = [{"dropped": 2, "gap": "queue_full"}, {"unknown_writer": "no tokenizer"}]


@pytest.mark.parametrize("loss", LOSSES, ids=["gap", "unknown writer"])
def test_entries_of_the_time_of_an_unknown_writer_are_withdrawn(site, loss):
    whole = [served(P, 0), served(Q, 24 * HOUR)]
    site.apply()
    report = site.apply_log([*whole, loss | {"started": T, "timestamp": T + 5}])
    assert (reasons(report), report.withdrawn) == ({"unknown_writer": 3}, 3)
    assert "they may have written" in warnings(report)
    assert site.cached(Request(P)) + site.cached(Request(Q)) == [False] * 3 + [True] * 3
    # Dropped records are lost for good. A line that was not converted can be converted later.
    assert site.apply_log(whole).promoted.entries == (0 if "dropped" in loss else 3)


@pytest.mark.parametrize("loss", LOSSES, ids=["gap", "unknown writer"])
def test_without_times_it_may_have_written_any_entry(store_url, tmp_path, loss):
    site = Deployment(store_url, tmp_path, [{"tokens": P}])
    assert reasons(site.apply_log([{"tokens": P}, loss])) == {"unknown_writer": 3}
    assert site.migration().status().pending
    report = site.apply(False, site.clean())
    assert report.promoted.entries == 3 and "whether legacy.clean_for is true" in warnings(report)


def test_an_unknown_request_that_bypassed_wrote_nothing(deploy):
    site = deploy([{"tokens": P}])
    assert reasons(site.apply_log([{"tokens": P}, LOSSES[1] | {"bypassed": True}])) == {}


def test_a_short_prompt_with_unknown_output_gets_a_warning(deploy):
    site = deploy([{"tokens": P, "lora": "A", "output_unknown": True}])
    assert warnings(site.apply()) == ""
    short = {"tokens": P[:3], "lora": "B", "output_unknown": True}
    assert "generated tokens" in warnings(site.apply_log([short]))


@pytest.mark.parametrize("keys_only", [False, True])
def test_a_node_s_own_log_is_enough_and_a_lost_record_is_noticed(deploy, keys_only):
    site = deploy([])
    log = EngineLog(str(site.log), keys_only=keys_only)
    for tokens in (P, Q, P[::-1]):
        ticket = log.begin()
        site.writer.write(dict.fromkeys(site.engine.legacy_keys(Request(tokens)), b"kv"))
        log.write(ticket, Served("id", Request(tokens), site.engine, Outcome(), False))
    log.close()
    planned = run_cli(*site.arguments("plan"), "--json")
    report = json.loads(planned.stdout)
    assert (report["promoted"]["entries"], report["notes"], planned.stderr) == (9, [], "")
    lines = site.log.read_text().splitlines(keepends=True)
    site.log.write_text(
        "".join(line for line in lines if json.loads(line)["writer"]["number"] != 2)
    )
    printed = run_cli(*site.arguments("apply")).stdout
    assert "a file is missing" in printed and site.cached(Request(P)) == [False] * 3


@pytest.mark.parametrize(
    "other",
    [{"namespace": "0" * 16}, {"layout": "1" * 16}, {"target": "lmcache-inprocess"}],
    ids=str,
)
def test_a_log_of_nodes_with_other_names_is_refused(deploy, other):
    site = deploy([{"tokens": P}])
    own = {"tokens": P, "namespace": site.engine.namespace_id, "target": "native"}
    with pytest.raises(ConfigError, match=f"line 2 of the log is from a node whose {min(other)}"):
        site.apply_log([own, own | other])
    assert open_store(site.url).record_names() == []
    assert site.apply_log([own, {"tokens": Q}]).is_namespace_checked


def test_a_namespace_that_nothing_confirms_gets_warnings(deploy):
    site = deploy([{"tokens": P}])
    [of_the_nodes] = site.engine.derive(revision="abc").keys(Request(Q[:8])).texts()
    open_store(site.url).put(of_the_nodes, b"kv")
    assert "this config's is unchecked" in run_cli(*site.arguments("apply")).stderr
    assert "they will never ask" in run_cli(*site.arguments("prune"), "--dry-run").stderr


@pytest.mark.parametrize("records", [[], [{"dropped": 5}]], ids=["empty", "only a gap"])
def test_a_log_without_requests_does_not_clear_the_way_for_prune(deploy, records):
    site = deploy([{"tokens": P}])
    before = contents(site.url)
    for run in (site.migration().plan, site.migration().apply):
        with pytest.raises(MigrationError, match="shows no request"):
            run(as_log(records), trust_log=True)
    run_cli(*site.arguments("prune"), "--yes", status=1)
    assert contents(site.url) == before
    site.migration().apply()
    assert "loses the whole cache" in run_cli(*site.arguments("prune"), "--dry-run").stderr
