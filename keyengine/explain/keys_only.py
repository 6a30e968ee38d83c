"""Compares footprints, which show the chunk and the kind of field at which keys part, no value."""

from keyengine.explain.compare import end_causes
from keyengine.explain.explanation import Cause, Explanation, Side
from keyengine.logs.footprint import ID_BYTES, Footprint

# The producer and the field behind each kind of fact.
_SOURCES = {
    "lora": ("lora", "lora"),
    "cache_salt": ("cache_salt", "cache_salt"),
    "tags": ("tags", "tags"),
    "media_ids": ("mm_hash", "mm.identifier"),
    "media_spans": ("mm_hash", "mm"),
    "plugin": (None, "a plugin's extra keys"),
}
_NOT_SHOWN = "a keys-only record does not show"


def side_of(footprint: Footprint, shared: int = 0) -> Side:
    size = footprint.settings.chunk_size
    count = len(footprint.keys) // ID_BYTES
    spans = [(at * size, min((at + 1) * size, footprint.token_count)) for at in range(count)]
    return Side(footprint.token_count, spans, [at < shared for at in range(count)], [])


def common_ids(a: bytes, b: bytes) -> int:
    """How many chunks two chains start with in common."""
    count = min(len(a), len(b)) // ID_BYTES
    for chunk in range(count):
        cut = slice(chunk * ID_BYTES, (chunk + 1) * ID_BYTES)
        if a[cut] != b[cut]:
            return chunk
    return count


def shared_chunks(a: Footprint, b: Footprint) -> int:
    """How many keys they would share under one namespace."""
    if a.settings == b.settings:
        return common_ids(a.keys, b.keys) if a.tenant == b.tenant else 0
    settings = a.settings
    if _setting_causes(a, b):
        return 0
    bounds = [min(len(a.keys), len(b.keys)) // ID_BYTES, common_ids(a.tokens, b.tokens)]
    if settings.lookahead:
        bounds.append(common_ids(a.ahead, b.ahead))
    for fact in set(a.facts) ^ set(b.facts):
        bounds.append(max(fact.start - settings.lookahead, 0) // settings.chunk_size)
    return min(bounds)


def compare_footprints(a: Footprint, b: Footprint) -> Explanation:
    shared = shared_chunks(a, b)
    sides = side_of(a, shared), side_of(b, shared)
    first = shared if all(shared < len(side.spans) for side in sides) else None
    causes = _setting_causes(a, b)
    if not causes:
        causes = end_causes(*sides) if first is None else _chunk_causes(a, b, first)
    return Explanation(shared, first, causes, *sides)


def _setting_causes(a: Footprint, b: Footprint) -> list[Cause]:
    causes = []
    for name in ("chunk_size", "lookahead"):
        of_a = getattr(a.settings, name)
        of_b = getattr(b.settings, name)
        if of_a != of_b:
            causes.append(Cause("namespace", name, f"A has {of_a}, B has {of_b}"))
    return causes


def _chunk_causes(a: Footprint, b: Footprint, chunk: int) -> list[Cause]:
    start = chunk * a.settings.chunk_size
    end = start + a.settings.chunk_size + a.settings.lookahead
    causes = []
    cut = slice(chunk * ID_BYTES, (chunk + 1) * ID_BYTES)
    if a.tokens[cut] != b.tokens[cut] or a.ahead[cut] != b.ahead[cut]:
        detail = f"the tokens differ within [{start}, {end}); {_NOT_SHOWN} where"
        causes.append(Cause("token", "tokens", detail, start))
    only_a = {fact for fact in set(a.facts) - set(b.facts) if fact.start < end}
    only_b = {fact for fact in set(b.facts) - set(a.facts) if fact.start < end}
    for part, (producer, field) in _SOURCES.items():
        starts = [[fact.start for fact in only if fact.part == part] for only in (only_a, only_b)]
        if not any(starts):
            continue
        position = min(start for own in starts for start in own)
        detail = "they differ" if all(starts) else f"only {'A' if starts[0] else 'B'} has it"
        detail += f", from position {position}; {_NOT_SHOWN} the values"
        causes.append(Cause("producer", field, detail, position, producer))
    return causes
