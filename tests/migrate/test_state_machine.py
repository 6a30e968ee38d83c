"""A fleet that upgrades one node at a time. No schema 2 read may return another identity's KV.

A chunk's "KV" is a digest of its true identity and of the KV before it, as loaded. So KV
computed on top of a wrong hit is wrong here too. The operator declares only what is true.
"""

import hashlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from keyengine.logs import read_log
from keyengine.migration import Migration, ledger
from keyengine.stores import lookup, open_store
from migrate.fleet import HEADER, StockWriter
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


def as_log(records):
    return read_log(io.BytesIO("".join(json.dumps(each) + "\n" for each in records).encode()))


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


class Fleet(RuleBasedStateMachine):
    reads = 0

    @initialize(
        path=st.sampled_from(["inprocess", "mp"]),
        schema=st.sampled_from([0, 1]),
        is_native=st.booleans(),
        history=st.lists(indices, max_size=3),
    )
    def start(self, path, schema, is_native, history):
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.stock = open_store(self.folder), StockWriter(self.folder, path)
        legacy = {"path": path, "schema": schema, "vllm": False}
        target = "native" if is_native else f"lmcache-{path}"
        self.engine = make_engine(chunk_size=SIZE, legacy=legacy, target=target, phase="legacy")
        self.weights, self.log = 0, []
        self.is_log_whole = self.is_clean = True
        for index in history:
            self.stock_node_serves(index, is_logged=True)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def load(self, names):
        found = [self.store.get(name) for name in names]
        return [kv.removeprefix(HEADER) for kv in found[: [*found, None].index(None)]]

    def retract_clean_for(self):
        self.is_clean = False
        self.engine = self.engine.derive(legacy={"clean_for": None})

    @rule(index=indices, is_logged=st.sampled_from([True, True, True, False]))
    def stock_node_serves(self, index, is_logged):
        request, config = REQUESTS[index], self.engine.config
        # What the design lets a legacy key carry, stated apart from the code under test.
        unkeyed = request.tags if config.legacy.path == "mp" else request.cache_salt
        if request.lora or unkeyed or (request.mm and config.legacy.schema == 0):
            self.retract_clean_for()
        self.serve_from_legacy(index, self.engine.legacy_keys(request).texts(), is_logged)

    def serve_from_legacy(self, index, names, is_logged=True):
        loaded = self.load(names)
        computed = compute(REQUESTS[index], self.weights, loaded)
        self.stock.write(dict(list(zip(names, computed, strict=True))[len(loaded) :]))
        self.note_legacy_write(index, is_logged)

    def note_legacy_write(self, index, is_logged):
        if self.weights:
            self.retract_clean_for()  # the entries are no longer all of one namespace
        self.is_log_whole &= is_logged
        if is_logged:
            self.log.append(RECORDS[index])

    @rule(index=indices)
    def upgraded_node_serves(self, index):
        engine, request = self.engine, REQUESTS[index]
        plan = engine.plan(request)
        if engine.config.phase == "legacy":
            if plan.reads:
                self.serve_from_legacy(index, plan.reads[0].texts())
            else:
                self.log.append(RECORDS[index] | {"bypassed": True})
            return
        hit = lookup(engine, self.store, plan.reads)
        pinned = [chain for chain in plan.reads if chain.schema == hit.schema]
        loaded = self.load(engine.stored_names(pinned[0])) if pinned else []
        computed = compute(request, self.weights, loaded)
        assert computed == compute(request, self.weights), "a wrong hit"
        for chain in plan.writes:
            for name, kv in zip(engine.stored_names(chain), computed, strict=True):
                self.store.put(name, kv)
        if len(plan.writes) == 2:
            self.note_legacy_write(index, is_logged=True)

    @rule(phase=st.sampled_from(["legacy", "dual", "dual", "native"]), write_legacy=st.booleans())
    def change_phase(self, phase, write_legacy):
        self.engine = self.engine.derive(phase=phase, write_legacy=write_legacy and phase == "dual")

    @precondition(lambda self: self.is_clean and not self.weights)
    @rule()
    def declare_clean(self):
        self.engine = self.engine.derive(legacy={"clean_for": self.engine.namespace_id})

    @precondition(lambda self: not self.weights)
    @rule()
    def change_weights(self):
        self.weights, self.is_log_whole = 1, False
        self.engine = self.engine.derive(namespace={"weights": 1})  # clean_for is left stale

    @rule(choice=st.integers(0, 9))
    def evict(self, choice):
        entries = sorted(entry for entry, _ in self.store.scan())
        self.store.delete(entries[choice::10])

    @rule()
    def apply(self):
        Migration(self.engine, self.store).apply(as_log(self.log), trust_log=self.is_log_whole)

    @rule(is_forward=st.booleans())
    def prune_or_roll_back(self, is_forward):
        migration = Migration(self.engine, self.store)
        status = migration.status()
        if is_forward and not status.pending:
            migration.prune()
        elif all(step.status != "pruned" for step in status.steps):
            migration.rollback()

    @invariant()
    def every_schema_2_entry_holds_its_own_identity_s_kv(self):
        for request in REQUESTS:
            names = self.engine.stored_names(self.engine.keys(request))
            for name, kv in zip(names, compute(request, self.weights), strict=True):
                for stored in self.load([name]):
                    Fleet.reads += 1
                    assert stored == kv, "a wrong hit"


def run_fleet(examples):
    quick = settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate])
    run_state_machine_as_test(Fleet, settings=settings(quick, report_multiple_bugs=False))


def test_no_schema_2_read_returns_another_identity_s_kv():
    run_fleet(examples=250)
    assert Fleet.reads > 1000


def test_the_machine_catches_a_migration_that_ignores_ancestors(monkeypatch):
    monkeypatch.setattr(ledger, "_SPREAD_DOUBT", "SELECT 1")
    with pytest.raises(AssertionError, match="a wrong hit"):
        run_fleet(examples=500)
