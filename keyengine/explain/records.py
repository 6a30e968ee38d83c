"""Explains records of a log: by their keys, and by what they say happened."""

from msgspec.structs import replace

from keyengine.engine import KeyEngine
from keyengine.errors import LogError, RequestError, quote
from keyengine.explain import outcomes
from keyengine.explain.compare import explain
from keyengine.explain.explanation import Cause, Explanation, Side
from keyengine.explain.keys_only import compare_footprints, side_of
from keyengine.legacy.phases import PhasePolicy
from keyengine.logs import LogEntry
from keyengine.logs.footprint import Footprint, Footprinter, Settings

_NO_KEYS = Side(0, [], [], [])


class RecordExplainer:
    """`is_stated` says that the engine's config is meant to be that of the nodes."""

    def __init__(self, engine: KeyEngine, *, is_stated: bool = True) -> None:
        self.engine = engine
        self._is_stated = is_stated
        self._footprinters: dict[tuple[int, int], Footprinter] = {}

    def explain(self, a: LogEntry, b: LogEntry | None) -> Explanation:
        """With no `b`, only what the record `a` says of itself."""
        entries = {"A": a} if b is None else {"A": a, "B": b}
        result = self._by_keys(a, b)
        causes = [cause for name, entry in entries.items() for cause in self.bypass(name, entry)]
        # A record knows better than a config why its request bypassed.
        told = {cause.field for cause in causes}
        causes += [c for c in result.causes if c.kind != "phase" or c.field not in told]
        notes = [note for item in entries.items() for note in outcomes.outcome_note(*item)]
        if b is not None:
            if apart := self.node_causes(a, b):
                causes += apart
                result = _unshared(result)
            notes += outcomes.shortfall_note(a, b, result)
        own = self.engine.namespace_id
        if self._is_stated and any(e.namespace not in (None, own) for e in entries.values()):
            notes.append(
                f"The config's namespace, {quote(own)}, is not that of each record, so its chunks "
                "may not be the nodes'. Give the file that keyengine.write_config wrote."
            )
        return replace(result, causes=causes, notes=notes)

    def node_causes(self, a: LogEntry, b: LogEntry) -> list[Cause]:
        if self._is_stated and a.timestamp is None and a.namespace is None:
            a = replace(a, namespace=self.engine.namespace_id)  # no node has served it yet
        return outcomes.node_causes(a, b)

    def bypass(self, name: str, entry: LogEntry) -> list[Cause]:
        if reason := outcomes.bypass_reason(entry):
            return [outcomes.recorded_bypass(name, reason)]
        if not entry.bypassed or entry.outcome is not None:
            return []
        if self._is_stated and not PhasePolicy.of(self.engine).reads_legacy:
            return []  # in this phase every record has the mark
        return [outcomes.marked_bypass(name, self._lost(entry))]

    def footprint(self, entry: LogEntry, like: Settings | None) -> Footprint:
        """Without a stated config, a whole request is cut into chunks `like` another record."""
        if entry.keyed is not None:
            if entry.keyed.footprint is None:
                reason = entry.keyed.refusal
                raise LogError(f"its node could not key it ({quote(reason)})", reason=reason)
            return entry.keyed.footprint
        config = self.engine.config
        cuts = config if like is None or self._is_stated else like
        key = cuts.chunk_size, cuts.lookahead
        if key not in self._footprinters:
            engine = self.engine.derive(chunk_size=cuts.chunk_size, lookahead=cuts.lookahead)
            self._footprinters[key] = Footprinter(engine)
        return self._footprinters[key].of(entry.request)

    def _lost(self, entry: LogEntry) -> str | None:
        if entry.keyed is not None:
            return entry.keyed.lost
        try:
            return self.engine.lost_by_legacy_key(entry.request)
        except (RequestError, LogError):
            return "prompt_embeds" if entry.has_embeds else None

    def _by_keys(self, a: LogEntry, b: LogEntry | None) -> Explanation:
        if b is None:
            return Explanation(0, None, [], _NO_KEYS, _NO_KEYS)
        if is_whole(a) and is_whole(b):
            return explain(self.engine, a.request, b.request)
        like = settings_of(a) or settings_of(b)
        footprints: list[Footprint | None] = []
        causes = []
        for name, entry in zip("AB", (a, b), strict=True):
            try:
                footprints.append(self.footprint(entry, like))
            except (RequestError, LogError) as error:
                if entry.keyed is None and not is_whole(entry) and not self.bypass(name, entry):
                    raise  # the log's doing, and nothing that happened to the request
                footprints.append(None)
                causes.append(Cause("refused", f"request {name}", str(error)))
        of_a, of_b = footprints
        if of_a and of_b:
            return compare_footprints(of_a, of_b)
        side_a, side_b = (side_of(each) if each else _NO_KEYS for each in footprints)
        return Explanation(0, None, causes, side_a, side_b)


def is_whole(entry: LogEntry) -> bool:
    return entry.error is None and entry.known is not None and not entry.has_embeds


def settings_of(entry: LogEntry) -> Settings | None:
    return entry.keyed.footprint.settings if entry.keyed and entry.keyed.footprint else None


def _unshared(result: Explanation) -> Explanation:
    a, b = (replace(side, is_shared=[False] * len(side.spans)) for side in (result.a, result.b))
    first = 0 if a.spans and b.spans else None
    return replace(result, shared_chunks=0, first_differing_chunk=first, a=a, b=b)
