"""Who addressed each legacy entry, by the log. It lives in SQLite, so a log of any size fits.

An entry gets a new name only if every request that addresses it agrees on that name, and the same
holds for every chunk before it: KV computed on top of a wrong hit is wrong too.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from keyengine._util.scratch import scratch_database, select_in
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.key import Keys
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.layer_order import check_layer_order
from keyengine.legacy.lmcache_hash import ChunkHash, check_recomputable
from keyengine.legacy.lmcache_names import LMCacheScope, through_file_name
from keyengine.migration.deployment import LegacyShare
from keyengine.migration.profiles import ProfileFinder
from keyengine.migration.script import Verdict
from keyengine.request import Request
from keyengine.stores import Entry, Store
from keyengine.targets import StoredName, target_of

_LONGEST_REQUEST_SECONDS = 3600  # a request may be logged when it ends, after it has written
_FLUSH_AT = 50_000
_TABLES = """
CREATE TABLE claims (id PRIMARY KEY, hash, tenant, vouched, flaw) WITHOUT ROWID;
CREATE TABLE hints (id PRIMARY KEY, flaw) WITHOUT ROWID;
CREATE TABLE links (parent, child);
"""
_CLAIM = """
INSERT INTO claims VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
    flaw = coalesce(flaw, excluded.flaw,
                    CASE WHEN hash != excluded.hash THEN 'ambiguous_writer' END),
    vouched = vouched OR excluded.vouched
"""
_SPREAD_DOUBT = """
WITH RECURSIVE doubted(id) AS (
    SELECT id FROM claims WHERE flaw IS NOT NULL
    UNION SELECT child FROM links JOIN doubted ON parent = doubted.id
)
UPDATE claims SET flaw = 'ambiguous_ancestor' WHERE flaw IS NULL AND id IN doubted
"""


def _entry_id(chunk_hash: ChunkHash, suffix: str) -> bytes:
    """The same for all ranks and layers of a chunk."""
    if not suffix and isinstance(chunk_hash, int) and abs(chunk_hash) < 2**64:
        return chunk_hash.to_bytes(9, signed=True)  # the usual case needs no second hash
    return sha256(f"{chunk_hash!r}{suffix}".encode(errors="surrogatepass")).digest()[:16]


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
        self._config = config
        self._share = LegacyShare(engine)
        self._target = target_of(config)
        scope = engine.scope
        self._speller = lru_cache(maxsize=4096)(
            lambda tenant, *at: self._target.speller(replace(scope, tenant=tenant).for_shard(*at))
        )
        self._profiles = ProfileFinder(config)
        self._database = scratch_database(cache_megabytes=128)
        self._database.executescript(_TABLES)
        self._claims: list[tuple[Any, ...]] = []
        self._hints: dict[bytes, str] = {}
        self._links: set[tuple[bytes, bytes]] = set()
        self._log_start: float | None = None
        self._log_end: float | None = None
        self._is_clean = engine.clean_for_matches
        self._older_than_log = 0
        self._is_settled = self._any_judged = self._any_matched = False

    def saw(self, request: Request, timestamp: float | None) -> None:
        """Note a logged request, whether or not it wrote anything."""
        check_layer_order(self._config)  # with no log nothing is promoted, and prune can follow
        self._profiles.sample(request)
        if timestamp is not None:
            self._log_start = min(timestamp, self._log_start or timestamp)
            self._log_end = max(timestamp, self._log_end or timestamp)

    def record(self, old: LegacyKeys, new: Keys | None, *, vouched: bool, doubt: str) -> None:
        """One request addressed `old`, and its KV is that of `new` as far as their spans agree.

        Its other entries get no name, for the reason `doubt`.
        """
        named = iter(() if new is None else zip(new.spans, self._target.hashes(new), strict=True))
        tenant = None if new is None else new.scope.tenant
        parent = None
        for span, entry_id in self._ids(old):
            new_span, new_hash = next(named, (None, None))
            if new_span == span:
                self._claims.append((entry_id, new_hash, tenant, vouched, None))
            else:
                named = iter(())
                self._claims.append((entry_id, None, None, False, doubt))
            if parent is not None:
                self._links.add((parent, entry_id))
            parent = entry_id
        self._distrust_lookalikes(old)
        if len(self._claims) >= _FLUSH_AT:
            self._flush()

    def suspect(self, old: LegacyKeys, *, beside: LegacyKeys, doubt: str, firmly: bool) -> None:
        """A request that is recorded under `beside` may have addressed `old` in its place.

        The entries that only `old` names get no name, for the reason `doubt`. Unless the suspicion
        is held `firmly`, another request's record overrules it.
        """
        recorded = {entry_id for _, entry_id in self._ids(beside)}
        others = [entry_id for _, entry_id in self._ids(old) if entry_id not in recorded]
        if firmly:
            self._claims += [(entry_id, None, None, False, doubt) for entry_id in others]
        else:
            self._hints.update(dict.fromkeys(others, doubt))

    def _distrust_lookalikes(self, old: LegacyKeys) -> None:
        # In a file name, "/" becomes "-SEP-" or "-", so two tags or salts can meet in one file.
        suffix = old.scope.suffix
        for other in {through_file_name(suffix), suffix.replace("/", "-")} - {suffix}:
            self._claims += [
                (_entry_id(chunk_hash, other), None, None, False, "ambiguous_writer")
                for chunk_hash in old.hashes
            ]

    @staticmethod
    def _ids(old: LegacyKeys) -> Iterator[tuple[tuple[int, int], bytes]]:
        for (start, end), chunk_hash in zip(old.spans, old.hashes, strict=True):
            if start < end:  # LMCache gives keys even to empty segments
                yield (start, end), _entry_id(chunk_hash, old.scope.suffix)

    def _flush(self) -> None:
        # In key order, each page of the index is visited once.
        self._database.executemany(_CLAIM, sorted(self._claims, key=lambda claim: claim[0]))
        self._database.executemany("INSERT INTO links VALUES (?, ?)", self._links)
        self._database.executemany("INSERT OR IGNORE INTO hints VALUES (?, ?)", self._hints.items())
        self._claims = []
        self._links = set()
        self._hints = {}

    def judge(self, entries: Sequence[tuple[Entry, StoredName]]) -> list[Verdict]:
        if not self._is_settled:
            self._flush()
            self._database.execute("CREATE INDEX by_parent ON links (parent)")
            self._database.execute(_SPREAD_DOUBT)
            self._is_settled = True
        ids = [
            _entry_id(name.hash, name.scope.suffix)
            if isinstance(name.scope, LMCacheScope) and self._share.holds(entry, name)
            else None
            for entry, name in entries
        ]
        rows = select_in(self._database, "SELECT * FROM claims WHERE id", list(filter(None, ids)))
        claims = {entry_id: claim for entry_id, *claim in rows}
        unclaimed = [entry_id for entry_id in ids if entry_id and entry_id not in claims]
        for entry_id, flaw in select_in(self._database, "SELECT * FROM hints WHERE id", unclaimed):
            claims[entry_id] = [None, None, False, flaw]
        self._any_judged |= bool(entries)
        self._any_matched |= bool(claims)
        return [
            self._verdict(entry, name, claims.get(entry_id))
            if entry_id
            else Verdict(reason="other_deployment")
            for (entry, name), entry_id in zip(entries, ids, strict=True)
        ]

    def _verdict(self, entry: Entry, name: StoredName, claim: list[Any] | None) -> Verdict:
        if claim is None:
            return Verdict(reason="not_in_log")
        new_hash, tenant, vouched, flaw = claim
        if flaw is not None:
            return Verdict(reason=flaw)
        if not vouched:
            return Verdict(reason="not_vouched")
        if self._log_end is not None and (entry.modified or 0) > self._log_end:
            return Verdict(reason="newer_than_log")
        if entry.modified and self._log_start:
            self._older_than_log += entry.modified < self._log_start - _LONGEST_REQUEST_SECONDS
        old = name.scope
        return Verdict(self._speller(tenant, old.worker_id, old.layer, old.group)(new_hash))

    def advice(self, store: Store) -> list[str]:
        if self._older_than_log and not self._is_clean:
            return [
                f"WARNING: {self._older_than_log:,} of the entries to promote were written before "
                "this log begins, so it cannot show their writers as --trust-log declares. Go on "
                "only if you know from elsewhere that no other adapter, salt or weights made them."
            ]
        return self._profiles.advice(store) if self._any_judged and not self._any_matched else []

    def close(self) -> None:
        self._database.close()
