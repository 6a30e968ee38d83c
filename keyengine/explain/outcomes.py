"""What two records say happened, which their keys cannot show."""

from keyengine.errors import printable, quote
from keyengine.explain.explanation import Cause, Explanation
from keyengine.key import SCHEMA
from keyengine.logs import LogEntry

# Such a request reads, and stores nothing.
_READ_ONLY = ("stale_prefix_cache", "suspect_prefix")
_LEGACY = "legacy_"


def bypass_reason(entry: LogEntry) -> str | None:
    return entry.outcome.bypass_reason if entry.outcome else None


def recorded_bypass(name: str, reason: str) -> Cause:
    shown = printable(reason[:80])
    detail = f"its node kept it out of the cache ({shown})"
    if reason in _READ_ONLY:
        detail = f"its node let it read the cache, and store nothing ({shown})"
    elif reason.startswith(_LEGACY):
        detail += f": in phase 'legacy' a key would lose its {shown.removeprefix(_LEGACY)}"
    return Cause("bypass", f"request {name}", detail)


def marked_bypass(name: str, lost: str | None) -> Cause:
    """For a record with the mark `bypassed` and no outcome, which does not show its phase."""
    why = f"a legacy key would lose its {lost}" if lost else "its record does not say why"
    detail = f"it bypassed the legacy keys ({why}), so in phase 'legacy' it went uncached"
    return Cause("bypass", f"request {name}", detail)


def node_causes(a: LogEntry, b: LogEntry) -> list[Cause]:
    """How the nodes that served them differ."""
    causes = []
    if a.namespace and b.namespace and a.namespace != b.namespace:
        detail = (
            f"A has {quote(a.namespace)}, B has {quote(b.namespace)}; give each node's config with "
            "--config to see the setting, unless the weights were updated between them"
        )
        causes.append(Cause("namespace", "namespace id", detail))
    if a.target and b.target:
        for field, of_a, of_b in (("layout", a.layout, b.layout), ("target", a.target, b.target)):
            if of_a != of_b:
                causes.append(Cause("shard", field, f"A has {quote(of_a)}, B has {quote(of_b)}"))
    return causes


def outcome_note(name: str, entry: LogEntry) -> list[str]:
    outcome = entry.outcome
    if outcome is None:
        return []
    under = f", in the namespace {quote(entry.namespace)}" if entry.namespace else ""
    if not outcome.hit_tokens:
        return [f"{name} loaded nothing from the cache{under}."]
    schema = "" if outcome.hit_schema is None else f" under schema {outcome.hit_schema}"
    return [f"{name} loaded {outcome.hit_tokens:,} tokens from the cache{schema}{under}."]


def shortfall_note(a: LogEntry, b: LogEntry, result: Explanation) -> list[str]:
    """Why the later of the two may have loaded other than the keys that they share."""
    is_a_later = (a.started or a.timestamp or 0) >= (b.started or b.timestamp or 0)
    reader, writer = (a, b) if is_a_later else (b, a)
    name, other = "AB" if is_a_later else "BA"
    side = result.a if is_a_later else result.b
    if reader.outcome is None or bypass_reason(reader):
        return []
    loaded = reader.outcome.hit_tokens
    shared = [span for span, is_shared in zip(side.spans, side.is_shared, strict=True) if is_shared]
    if loaded > (shared[-1][1] if shared else 0) and result.first_differing_chunk is not None:
        by_legacy = reader.outcome.hit_schema not in (None, SCHEMA)
        how = ", or legacy keys, which carry less, matched" if by_legacy else ""
        return [f"That is more than {name} shares with {other}: another request stored it{how}."]
    # An engine computes a prompt's last token itself, which can cost it the last chunk.
    if not shared or loaded >= max(shared[-1][0], 1) or bypass_reason(writer):
        return []
    if reader.started and writer.timestamp and reader.started < writer.timestamp:
        why = f"{other} was still running when {name} arrived, and may not have stored them yet"
    elif reader.bypassed and not writer.bypassed:
        why = f"{name} read no legacy keys, and in phase 'legacy' {other} wrote no others"
    elif writer.bypassed and not reader.bypassed:
        why = f"{other} wrote no legacy keys, and in phase 'legacy' {name} read no others"
    else:
        why = "the store may have evicted them"
    return [
        f"{name} loaded fewer chunks than it shares with {other}: {why}. Or the engine's own "
        "prefix cache had them, or they were output and no prompt."
    ]
