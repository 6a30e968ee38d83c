"""Who addressed each legacy entry, by the log: the judge that a re-keying script fills."""

from collections.abc import Iterator, Sequence
from itertools import repeat, starmap, takewhile
from operator import itemgetter, lt

from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.key import Keys, end_of
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.layer_order import check_layer_order
from keyengine.legacy.lmcache_hash import check_recomputable
from keyengine.logs import LogEntry
from keyengine.migration.case import Case
from keyengine.migration.deployment import Flatten, entry_ids
from keyengine.migration.evidence import MARK_BYTES, Witness
from keyengine.migration.findings import Backing
from keyengine.migration.logged import hides_identity, is_carried, loaded, spellings, witness_id
from keyengine.migration.profiles import ProfileFinder
from keyengine.migration.script import Context, Verdict, reading_of
from keyengine.request import Request
from keyengine.stores import Entry, Store
from keyengine.stores.directory_names import flattened_in_files
from keyengine.stores.s3_names import FLAT, object_key
from keyengine.targets import StoredName

_mark_of = itemgetter(slice(MARK_BYTES))


def _flattened_anywhere(text: str) -> dict[str, str]:
    """For a ledger that is not told its store."""
    return flattened_in_files(text) | {FLAT: object_key(text, FLAT)}


class Ledger:
    """A `Judge` of LMCache's entries. Record the whole log before the first verdict."""

    def __init__(self, engine: KeyEngine) -> None:
        config = engine.config
        if config.target not in ("native", f"lmcache-{config.legacy.path}"):
            raise ConfigError(
                f"legacy.path is {config.legacy.path!r} and target is {config.target!r}, but "
                "LMCache's two paths store payloads differently, so the entries would be misread; "
                f"use target = 'lmcache-{config.legacy.path}'"
            )
        check_recomputable(config.legacy)
        self._engine = engine
        self._flatten: Flatten = _flattened_anywhere
        self._case = Case(engine, self._flatten)
        self._profiles = ProfileFinder(config)
        self._trust_log = False
        self._logged = LogEntry(0)  # the record that `record` and `suspect` speak of

    def read(self, context: Context) -> Iterator[LogEntry]:
        """The log's requests, keys-only ones too. Record each before you take the next.

        Unlike `context.requests()` with `saw`, this also takes in the log's gaps, its unknown
        writers, and what each record says of its time, its hits and its bypass.
        """
        self._flatten = context.store.flatten
        self._trust_log = context.trust_log
        coverage = self._case.coverage
        reading = reading_of(context)
        for entry in reading.entries():
            if entry.gap is not None:
                coverage.note_gap(entry)
            elif entry.unknown_writer is not None:
                if not entry.bypassed:
                    coverage.note_unknown_writer(entry)
            else:
                self._begin(entry)
                yield reading.with_digest(entry)

    def saw(self, request: Request, timestamp: float | None) -> None:
        """Note a logged request, whether or not it wrote anything."""
        self._begin(LogEntry(0, known=request, timestamp=timestamp))

    def _begin(self, entry: LogEntry) -> None:
        # With no log nothing is promoted, and prune can follow.
        check_layer_order(self._engine.config)
        self._logged = entry
        if entry.known is not None:
            self._profiles.sample(entry.known)
        if entry.timestamp is not None:
            self._case.coverage.note_request(entry.source, entry.started, entry.timestamp)

    def record(self, old: LegacyKeys, new: Keys | None, *, vouched: bool, doubt: str) -> None:
        """One request addressed `old`, and its KV is that of `new` as far as their spans agree.

        Its other entries get no name, for the reason `doubt`.
        """
        case = self._case
        logged = self._logged
        suffix, lookalikes, is_flattened = spellings(logged, old, self._flatten)
        if logged.bypassed and not is_flattened and is_carried(logged, self._engine):
            return
        old = _without_empty(old)
        spans = old.spans
        entries = _ids(old, suffix)
        if not entries:
            return
        named = 0 if new is None or hides_identity(logged) else _agreeing(spans, new.spans)
        digests = [] if new is None else new.digest_list()
        witness = Witness(
            witness_id(logged, entries, end_of(spans)),
            entries,
            b"".join(map(_mark_of, digests[:named])),
            doubt,
            [(each, "ambiguous_writer") for other in lookalikes for each in _ids(old, other)],
            logged.bypassed,
            loaded(logged, spans),
            logged.started,
            logged.timestamp,
        )
        case.testimony.add(witness)
        if logged.bypassed:
            return
        if new is None:
            case.findings.hear(witness)
            return
        backing = self._backing(is_flattened) if vouched else Backing.NONE
        case.coverage.is_trusted |= backing == Backing.LOG
        case.findings.hear(witness, case.target.hashes(new), new.scope.tenant, backing)

    def suspect(self, old: LegacyKeys, *, beside: LegacyKeys, doubt: str, firmly: bool) -> None:
        """A request that is recorded under `beside` may have addressed `old` in its place.

        The entries that only `old` names get no name, for the reason `doubt`. Unless the suspicion
        is held `firmly`, another request's record overrules it.
        """
        case = self._case
        recorded = set(_ids(beside, spellings(self._logged, beside, self._flatten).own))
        suspected = _ids(_without_empty(old), spellings(self._logged, old, self._flatten).own)
        others = [each for each in suspected if each not in recorded]
        if not firmly:
            for entry in others:
                case.findings.hints.give(entry, doubt)
        elif others:
            suspects = [(entry, doubt) for entry in others]
            witness = Witness.of_suspects(suspects)
            case.testimony.add(witness)
            case.findings.hear(witness)

    def _backing(self, is_flattened: bool) -> Backing:
        if not self._engine.clean_for_matches:
            return Backing.LOG
        if is_flattened:  # its name is another request's too, so the key does not carry it
            return Backing.LOG if self._trust_log else Backing.NONE
        return Backing.CLEAN_FOR if is_carried(self._logged, self._engine) else Backing.LOG

    def judge(self, entries: Sequence[tuple[Entry, StoredName]]) -> list[Verdict]:
        if not self._case.is_settled:
            self._case.settle(())
        return self._case.judge(entries)

    def advice(self, store: Store) -> list[str]:
        case = self._case
        return self._profiles.advice(store) if case.any_judged and not case.any_matched else []

    def close(self) -> None:
        self._case.close()


def case_of(judge: object) -> Case | None:
    """The runner's way into a script's ledger."""
    return judge._case if isinstance(judge, Ledger) else None


def _without_empty(old: LegacyKeys) -> LegacyKeys:
    """LMCache gives keys even to empty segments."""
    if all(starmap(lt, old.spans)):
        return old
    kept = [index for index, (start, end) in enumerate(old.spans) if start < end]
    hashes = [old.hashes[index] for index in kept]
    spans = [old.spans[index] for index in kept]
    return LegacyKeys(old.schema, old.scope, hashes, spans, old.packed_tokens)


def _ids(old: LegacyKeys, suffix: str) -> list[bytes]:
    return entry_ids(old.hashes, repeat(suffix))


def _agreeing(old: list[tuple[int, int]], new: list[tuple[int, int]]) -> int:
    if old == new:
        return len(old)
    return sum(takewhile(bool, map(tuple.__eq__, old, new)))
