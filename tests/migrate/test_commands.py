import json
import re

import pytest

from keyengine import MigrationError, StoreError
from keyengine.logs import read_log
from keyengine.migration import Migration
from keyengine.stores import open_store
from migrate.fleet import Deployment, as_log, contents, plain_records, records_but_evidence
from support import ROOT, run_cli, write_log


@pytest.fixture
def site(any_store_url, tmp_path):
    return Deployment(any_store_url, tmp_path, plain_records(3, 2))


def new_names(site, index=0):
    return site.engine.stored_names(site.engine.keys(site.requests[index]))


def test_apply_is_idempotent_and_recorded(store_url, tmp_path):
    site = Deployment(store_url, tmp_path, plain_records(3, 2), legacy={"schema": 0})
    scripts = ["0001_stamp_schema_1", "0002_rekey_to_schema_2"]
    before = site.migration().status()
    assert (before.schema, before.pending) == (None, scripts)
    assert site.apply().promoted.entries == 6
    again = site.apply()
    assert (again.promoted.entries, again.already_promoted.entries) == (0, 6)
    after = json.loads(run_cli(*site.arguments("status"), "--json").stdout)
    assert (after["schema"], after["pending"], after["namespace"]) == (
        2,
        [],
        site.engine.namespace_id,
    )
    assert [(s["script"], s["status"]) for s in after["steps"]] == [(s, "applied") for s in scripts]
    assert site.migration(site.engine.derive(model="other")).status().pending == scripts


def test_a_second_runner_is_turned_away(site):
    with open_store(site.url).lock():
        assert "another keyengine process" in run_cli(*site.arguments("apply"), status=1).stderr
        with pytest.raises(StoreError, match="another keyengine process"):
            site.migration().rollback()
    assert site.cached(site.requests[0]) == [False, False]


@pytest.mark.parametrize("local_disk", [False, True], ids=["fs", "local disk"])
def test_a_running_legacy_writer_cannot_change_a_promoted_file(tmp_path, local_disk):
    site = Deployment(tmp_path, tmp_path, plain_records(1, 1), local_disk=local_disk)
    site.apply()
    promoted = tmp_path / new_names(site)[0]
    payload = promoted.read_bytes()
    assert promoted.stat().st_nlink == (1 if local_disk else 2)
    site.writer.write({site.engine.legacy_keys(site.requests[0])[0]: b"another identity's KV"})
    assert promoted.read_bytes() == payload
    result = site.migration().verify()
    assert result.passed and result.not_comparable == 1


def test_a_file_replaced_after_it_was_judged_is_not_promoted(tmp_path):
    site = Deployment(tmp_path, tmp_path, plain_records(1, 2))
    victim = site.engine.legacy_keys(site.requests[0])[1]
    report = site.apply(progress=lambda *_: site.writer.write({victim: b"newer"}))
    assert report.skipped["evicted"].entries == 1
    assert site.cached(site.requests[0]) == [True, False]


def test_verify_finds_damaged_and_missing_entries(site):
    run_cli(*site.arguments("verify"), status=1)
    site.apply()
    assert json.loads(run_cli(*site.arguments("verify"), "--json").stdout)["equal"] == 6
    store, (damaged, missing) = open_store(site.url), new_names(site)
    store.put(damaged, b"H" + store.get(damaged)[1:])
    store.delete(store.find([missing]))
    done = run_cli(*site.arguments("verify"), "--json", status=1)
    result = json.loads(done.stdout)
    assert (result["equal"], result["damaged"], result["missing"]) == (4, 1, 1)
    assert damaged in done.stderr


def test_verify_notices_a_write_into_a_linked_file(tmp_path):
    site = Deployment(tmp_path, tmp_path, plain_records(1, 1))
    site.apply()
    (tmp_path / new_names(site)[0]).write_bytes(b"both names now hold this")
    assert site.migration().verify().damaged == 1


def test_rollback_removes_only_what_apply_made(site):
    store, (earlier, later) = open_store(site.url), new_names(site)
    store.put(earlier, b"a live node's, from before")
    before = contents(site.url)
    site.apply()
    store.put(later, b"a live node's, after an eviction")
    result = json.loads(run_cli(*site.arguments("rollback"), "--json").stdout)
    assert (result["removed"]["entries"], result["kept"]["entries"]) == (4, 1)
    assert contents(site.url) == before | {later: b"a live node's, after an eviction"}
    assert records_but_evidence(site.url) == [] and site.migration().status().schema is None


def test_an_entry_that_a_node_writes_during_apply_is_the_node_s(site):
    store, name = open_store(site.url), new_names(site)[0]
    report = site.apply(progress=lambda *_: store.put(name, b"a live node's"))
    assert (report.promoted.entries, report.already_promoted.entries) == (5, 1)
    assert site.migration().verify().passed
    site.migration().rollback()
    assert store.get(name) == b"a live node's"


def test_prune_asks_first_and_deletes_only_this_deployment_s_legacy_entries(site):
    assert "has not been applied" in run_cli(*site.arguments("prune"), "--yes", status=1).stderr
    own = set(contents(site.url))
    strangers = ["other/model@1@0@ab@bfloat16", "org/vlm@2@0@ab@bfloat16", "org/vlm@1@0@ab@half"]
    site.writer.write(
        dict.fromkeys([*strangers, "ke3.0123456789abcdef._._@1@0@ab@bfloat16"], b"kv")
    )
    for name in (
        "notes.txt",
        "org-SEP-vlm@1@0@ab@bfloat16.tmp",
        "org-SEP-vlm@1@0@xy@bfloat16.data",
    ):
        site.writer.write_foreign(name)
    site.apply()
    before = contents(site.url)

    for answer in ("", "n\n"):
        assert "6 entries" in run_cli(*site.arguments("prune"), stdin=answer, status=1).stderr
    run_cli(*site.arguments("prune"), "--dry-run", "--yes")
    assert contents(site.url) == before
    run_cli(*site.arguments("prune"), stdin="y\n")
    assert contents(site.url) == {name: kv for name, kv in before.items() if name not in own}
    assert "only copies" in run_cli(*site.arguments("rollback"), status=1).stderr
    assert site.migration().verify().passed


def test_the_digest_map_is_read_or_refused(tmp_path):
    site = Deployment(tmp_path, tmp_path, [{"tokens": list(range(8)), "lora": "sql"}])
    digests = tmp_path / "digests"
    for text, status in (('{"sql": "ab12"}', 0), ('sql = "ab12"', 0), ('{"sql": 1}', 2), ("[", 2)):
        digests.write_text(text)
        done = run_cli(*site.arguments("plan"), "--lora-digests", digests, status=status)
        assert "without a digest" not in done.stdout


def test_every_digest_map_is_used_and_two_digests_for_a_name_are_refused(tmp_path):
    records = [{"tokens": [number] * 8, "lora": name} for number, name in enumerate("ab")]
    site = Deployment(tmp_path, tmp_path, records)
    maps = {"a": '{"a": "01"}', "b": 'b = "02"', "c": '{"a": "03"}', "d": '{"a": "01", "a": "03"}'}
    for name, text in maps.items():
        (tmp_path / name).write_text(text)

    def plan(names, status):
        flags = [part for name in names for part in ("--lora-digests", tmp_path / name)]
        return run_cli(*site.arguments("plan"), *flags, status=status)

    assert "without a digest" not in plan("ab", 0).stdout
    assert "two digests" in plan("ac", 2).stderr and "two digests" in plan("d", 2).stderr


def test_every_log_flag_is_used(tmp_path):
    site = Deployment(tmp_path, tmp_path, [{"tokens": [1] * 8, "cache_salt": "acme"}])
    other = write_log(tmp_path / "other", [{"tokens": [1] * 8, "cache_salt": "globex"}])
    report = json.loads(run_cli(*site.arguments("apply"), "--log", other, "--json").stdout)
    assert (report["requests"], list(report["skipped"])) == (2, ["ambiguous_writer"])


@pytest.mark.parametrize(
    ("declared", "shown"), [(None, "unset"), ("0" * 16, "0000000000000000, another id")]
)
def test_status_says_what_clean_for_is(tmp_path, declared, shown):
    site = Deployment(tmp_path, tmp_path, [], legacy={"clean_for": declared})
    printed = run_cli(*site.arguments("status")).stdout
    assert re.search(rf"legacy.clean_for +{shown}(:|$)", printed, re.M)


COUNTING_SCRIPT = """
FROM_SCHEMA, TO_SCHEMA = {start}, {start} + 1
def plan(context):
    for _ in range({passes}):
        lines = [entry.line for entry in context.requests()]
    context.note(f"{start}: {{lines}}")
"""


def migration_of_scripts(site, folder, passes):
    for start, count in enumerate(passes, 1):
        (folder / f"000{start}_x.py").write_text(COUNTING_SCRIPT.format(start=start, passes=count))
    return site.migration(scripts=folder)


def test_every_script_gets_the_whole_log(tmp_path):
    site = Deployment(tmp_path, tmp_path, plain_records(2, 1))
    report = migration_of_scripts(site, tmp_path, [2, 1]).plan(read_log(site.log))
    assert (report.notes, report.requests) == (["1: [1, 2]", "2: [1, 2]"], 2)


def test_a_second_pass_over_a_pipe_is_refused_and_not_empty(tmp_path):
    site = Deployment(tmp_path, tmp_path, plain_records(2, 1))
    migration = migration_of_scripts(site, tmp_path, [2])
    assert migration.plan(list(read_log(site.log))).notes == ["1: [1, 2]"]
    with pytest.raises(MigrationError, match="can be read only once"):
        migration.plan(read_log(site.log))


def test_a_script_that_knows_only_whole_requests_cannot_pass_over_other_records(tmp_path):
    site = Deployment(tmp_path, tmp_path, plain_records(1, 1))
    log = [*plain_records(1, 1), {"dropped": 3}, {"unknown_writer": "no tokens"}]
    with pytest.raises(MigrationError, match="2 record.s. of the log cannot be read"):
        migration_of_scripts(site, tmp_path, [1, 1]).apply(as_log(log))


def test_scripts_must_follow_on_from_one_another(tmp_path):
    site = Deployment(tmp_path, tmp_path, [])
    for name, start in (("0001_a.py", 0), ("0002_b.py", 2)):
        (tmp_path / name).write_text(f"FROM_SCHEMA, TO_SCHEMA, plan = {start}, {start + 1}, print")
    with pytest.raises(
        MigrationError, match="0002_b goes from schema 2 to 3; it must go up from 1"
    ):
        Migration(site.engine, open_store(tmp_path), scripts=tmp_path)


def test_the_records_of_format_1_still_open(tmp_path):
    """A store that release 0.1 migrated. It stands for all such stores, so never edit it."""
    site = Deployment(tmp_path, tmp_path, [])
    saved = json.loads((ROOT / "tests/data/migrated-store-format-1.json").read_text())
    for name, content in saved.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes.fromhex(content))
    result = site.migration().verify()
    assert result.passed and result.equal == 2
    assert site.migration().rollback().removed.entries == 2
