"""A fleet that upgrades one node at a time. No schema 2 read may return another identity's KV.

A chunk's "KV" is a digest of its true identity and of the KV before it, as loaded. So KV
computed on top of a wrong hit is wrong here too.

The operator errs wherever evidence can show it: by trusting a log that began late or is given in
pieces, and by declaring `clean_for` though the log shows what the stock nodes served. Where nothing
could show it, the operator declares only what is true.
"""

import hashlib
import inspect
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RULE_MARKER,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from keyengine import MigrationError
from keyengine.key import tenant_handle
from keyengine.migration import Migration, case, findings, promote, review, runner
from keyengine.migration.evidence import Evidence
from keyengine.stores import erase, lookup
from keyengine.stores.directory import DirectoryStore
from migrate.fleet import HEADER, StockWriter, as_log, keys_only, warnings
from support import make_engine

SIZE = 8
IDENTITIES = [
    {},
    {},
    {"lora": "A"},
    {"lora": "B"},
    {"lora": {"name": "A", "start": SIZE}},
    {"cache_salt": "s"},
    {"tags": {"t": "1"}},
    *({"mm": [{"identifier": name, "offset": SIZE, "length": 2}]} for name in ("0x1", "0x10001")),
]
RECORDS = [{"tokens": [7] * SIZE * chunks, **each} for chunks in (1, 3) for each in IDENTITIES]
REQUESTS = [entry.request for entry in as_log(RECORDS)]
indices = st.integers(0, len(RECORDS) - 1)


def compute(request, weights, loaded=()):
    """The KV of every chunk, going on from the chunks that were `loaded`."""
    chunks = list(loaded)
    for end in range(SIZE * (len(chunks) + 1), len(request.tokens) + 1, SIZE):
        lora = request.lora if request.lora and request.lora.start < end else None
        media = [item for item in request.mm if item.offset < end]
        facts = chunks[-1:], weights, lora, media, request.cache_salt, dict(request.tags)
        chunks.append(hashlib.sha256(repr(facts).encode()).digest())
    return chunks


_expected = {}


def expected_entries(engine, weights):
    """Each schema 2 name with its right KV."""
    kind = engine.config.target, weights
    if kind not in _expected:
        _expected[kind] = {
            pair
            for request in REQUESTS
            for pair in zip(
                engine.stored_names(engine.keys(request)), compute(request, weights), strict=True
            )
        }
    return _expected[kind]


class EvictingStore(DirectoryStore):
    """It can lose all its records at once, as Redis can."""

    def evict_records(self):
        for name in self.record_names():
            self.write_record(name, None)


class Fleet(RuleBasedStateMachine):
    reads = 0

    @initialize(
        path=st.sampled_from(["inprocess", "mp"]),
        schema=st.sampled_from([0, 1]),
        is_native=st.booleans(),
        kind_of_log=st.sampled_from(["untimed", "timed", "a node's, keys only"]),
        before_the_log=st.lists(indices, max_size=1),
        history=st.lists(indices, min_size=1, max_size=3),
    )
    def start(self, path, schema, is_native, kind_of_log, before_the_log, history):
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.stock = EvictingStore(self.folder), StockWriter(self.folder, path)
        legacy = {"path": path, "schema": schema, "vllm": False}
        target = "native" if is_native else f"lmcache-{path}"
        self.engine = make_engine(chunk_size=SIZE, legacy=legacy, target=target, phase="legacy")
        self.has_times, self.is_a_node_s = kind_of_log != "untimed", "node" in kind_of_log
        self.weights, self.clock, self.log = 0, 1_700_000_000, []
        self.unlogged = {}  # the files that no logged request wrote, and their times
        self.may_trust = self.is_clean = True
        self.unclean = set()  # the requests that make clean_for untrue
        self.is_erased = False
        for index in before_the_log:
            self.stock_node_serves(index, is_logged=False)
        for index in history:
            self.stock_node_serves(index, is_logged=True)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def load(self, names):
        found = [self.store.get(name) for name in names]
        return [kv.removeprefix(HEADER) for kv in found[: [*found, None].index(None)]]

    def files(self):
        """Each file's time of writing."""
        return {each.name: each.stat().st_mtime for each in self.folder.glob("*.data")}

    def is_lost_by_legacy_key(self, request):
        """What the design lets a legacy key carry, stated apart from the code under test."""
        legacy = self.engine.config.legacy
        unkeyed = request.tags if legacy.path == "mp" else request.cache_salt
        return bool(request.lora or unkeyed or (request.mm and legacy.schema == 0))

    def retract_clean_for(self):
        self.engine = self.engine.derive(legacy={"clean_for": None})

    @rule(index=indices, is_logged=st.sampled_from([True, True, True, False]))
    def stock_node_serves(self, index, is_logged):
        if self.is_lost_by_legacy_key(REQUESTS[index]):
            self.unclean.add(index)
            self.retract_clean_for()
        self.serve_from_legacy(index, self.engine.legacy_keys(REQUESTS[index]).texts(), is_logged)

    def serve_from_legacy(self, index, names, is_logged=True):
        loaded = self.load(names)
        computed = compute(REQUESTS[index], self.weights, loaded)
        before = self.files()
        self.stock.write(dict(list(zip(names, computed, strict=True))[len(loaded) :]))
        self.note_legacy_write(index, before, len(loaded), is_logged)

    def note_legacy_write(self, index, before, loaded, is_logged):
        if self.weights:
            self.is_clean = False  # the entries are no longer all of one namespace
            self.retract_clean_for()
        self.clock += 1000
        for file, written in self.files().items():
            if written != before.get(file) and not file.startswith("ke2"):
                os.utime(self.folder / file, (self.clock, self.clock))
                if not is_logged:
                    self.unlogged[file] = self.clock
        self.notice_vanished_traces()
        if is_logged:
            outcome = {"hit_tokens": loaded * SIZE, "hit_schema": 1 if loaded else None}
            self.add_record(index, **({"outcome": outcome} if self.is_a_node_s else {}))
        elif self.log or not self.has_times:
            self.may_trust = False  # nothing tells this write from a logged request's

    def add_record(self, index, **fields):
        times = {"started": self.clock - 1, "timestamp": self.clock + 1} if self.has_times else {}
        self.log.append(RECORDS[index] | times | fields)

    def notice_vanished_traces(self):
        """An unlogged write that is gone before any apply saw it has left nothing to go by."""
        if not self.unlogged.items() <= self.files().items():
            self.may_trust = False

    @rule(index=indices)
    def upgraded_node_serves(self, index):
        engine, request = self.engine, REQUESTS[index]
        plan = engine.plan(request)
        if engine.config.phase == "legacy":
            if plan.reads:
                self.serve_from_legacy(index, plan.reads[0].texts())
            else:
                self.add_record(index, bypassed=True)
            return
        hit = lookup(engine, self.store, plan.reads)
        pinned = [chain for chain in plan.reads if chain.schema == hit.schema]
        loaded = self.load(engine.stored_names(pinned[0])) if pinned else []
        computed = compute(request, self.weights, loaded)
        assert computed == compute(request, self.weights), "a wrong hit"
        if self.is_erased and request.cache_salt:
            return  # an erased tenant's traffic has stopped
        before = self.files()
        for chain in plan.writes:
            for name, kv in zip(engine.stored_names(chain), computed, strict=True):
                self.store.put(name, kv)
        if len(plan.writes) == 2:
            self.note_legacy_write(index, before, 0, is_logged=True)

    @rule(phase=st.sampled_from(["legacy", "dual", "dual", "native"]), write_legacy=st.booleans())
    def change_phase(self, phase, write_legacy):
        self.engine = self.engine.derive(phase=phase, write_legacy=write_legacy and phase == "dual")

    @precondition(lambda self: self.is_clean and not self.unclean and not self.weights)
    @rule()
    def declare_clean(self):
        self.engine = self.engine.derive(legacy={"clean_for": self.engine.namespace_id})

    @precondition(lambda self: not self.weights)
    @rule()
    def change_weights(self):
        self.weights, self.may_trust = 1, False
        self.engine = self.engine.derive(namespace={"weights": 1})  # clean_for is left stale

    @rule(choice=st.integers(0, 9))
    def evict(self, choice):
        entries = sorted(entry for entry, _ in self.store.scan())
        self.store.delete(entries[choice::10])
        self.notice_vanished_traces()

    def migrate(self, records, engine=None, trust_log=None):
        engine = engine or self.engine
        log = as_log(keys_only(engine, records) if self.is_a_node_s else records)
        trust_log = self.may_trust if trust_log is None else trust_log
        return Migration(engine, self.store).apply(log, trust_log=trust_log)

    @rule()
    def apply(self):
        self.migrate(self.log)

    @rule(order=st.randoms(use_true_random=False), rolls_back=st.booleans())
    def apply_in_pieces(self, order, rolls_back):
        records = order.sample(self.log, len(self.log))
        for piece in filter(None, (records[::2], records[1::2])):
            self.migrate(piece)
            if rolls_back:
                self.prune_or_roll_back(is_forward=False)
                rolls_back = False

    @precondition(lambda self: self.is_clean and self.unclean and not self.weights)
    @rule()
    def declare_clean_though_the_log_shows_otherwise(self):
        """The traffic that stock nodes had comes again, and this time it bypasses."""
        for index in sorted(self.unclean):
            self.add_record(index, bypassed=True)
        engine = self.engine.derive(legacy={"clean_for": self.engine.namespace_id})
        report = self.migrate(self.log, engine, trust_log=False)
        if any(not REQUESTS[index].mm for index in self.unclean):
            assert "the log shows some" in warnings(report)

    @rule(is_forward=st.booleans())
    def prune_or_roll_back(self, is_forward):
        migration = Migration(self.engine, self.store)
        status = migration.status()
        if is_forward and not status.pending:
            migration.prune()
            self.notice_vanished_traces()
        elif all(step.status != "pruned" for step in status.steps):
            try:
                migration.rollback()
            except MigrationError as error:
                assert error.reason == "records_lost" and not status.steps

    @rule()
    def erase_the_tenant(self):
        erase(self.store, salt="s")
        self.is_erased = True
        self.notice_vanished_traces()

    def schema_2_tenants(self):
        own = self.engine.namespace_id
        return [name.tenant for _, name in self.store.scan() if name and name.namespace == own]

    @rule()
    def lose_the_records(self):
        """The operator tries to go back, and then does as the refusal says."""
        self.store.evict_records()
        migration = Migration(self.engine, self.store)
        assert not migration.verify().passed
        try:
            migration.rollback()
        except MigrationError:
            erase(self.store, namespace=self.engine.namespace_id)
        assert not self.schema_2_tenants(), "a silent loss"
        if self.is_erased:
            self.erase_the_tenant()

    @invariant()
    def every_schema_2_entry_holds_its_own_identity_s_kv(self):
        present = {entry.name for entry, _ in self.store.scan()}
        for name, kv in expected_entries(self.engine, self.weights):
            if name in present:
                Fleet.reads += 1
                assert self.load([name]) == [kv], "a wrong hit"

    @invariant()
    def an_erased_tenant_stays_away(self):
        if self.is_erased:
            assert tenant_handle("s") not in self.schema_2_tenants(), "an erased tenant is back"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def run_fleet(examples, machine=Fleet, steps=12):
    quick = settings(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=settings(quick, report_multiple_bugs=False))


def test_no_schema_2_read_returns_another_identity_s_kv():
    run_fleet(examples=int(os.environ.get("FLEET_EXAMPLES", 200)))
    assert Fleet.reads > 500


def with_only(*rules):
    """The same machine with fewer rules, which reaches a rare order of steps sooner."""
    others = [name for name, each in vars(Fleet).items() if hasattr(each, RULE_MARKER)]
    plain = {name: inspect.unwrap(vars(Fleet)[name]) for name in others if name not in rules}
    return type("Narrow", (Fleet,), plain)


def nothing(*arguments, **options):
    return None


def everything(store):
    return True


FAULTS = {
    "ancestors are ignored": ((findings.Reasons, "spread", nothing), ["apply"]),
    "older entries are trusted": ((case, "_doubt", nothing), ["apply"]),
    "bypassed requests are ignored": (
        (findings.Findings, "contest", nothing),
        ["apply", "declare_clean_though_the_log_shows_otherwise"],
    ),
    "earlier logs are forgotten": ((Evidence, "add", nothing), ["apply_in_pieces"]),
    "a withdrawal removes nothing": ((review, "withdraw", nothing), ["apply_in_pieces"]),
    "erasures are ignored": ((promote, "is_erased", nothing), ["apply", "erase_the_tenant"]),
    "lost records go unnoticed": (
        (runner, "has_history", everything),
        ["apply", "lose_the_records"],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_machine_catches_a_migration_in_which(monkeypatch, fault):
    patch, rules = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match="a wrong hit|an erased tenant is back|a silent loss"):
        # It stops at the first catch. The rarest fault shows about once in 700 examples.
        run_fleet(10_000, with_only(*rules), steps=3)
