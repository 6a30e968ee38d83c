"""Names what differs between two configs, or between two chunks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from keyengine.config import NAMESPACE_FIELDS, Config
from keyengine.engine import KeyEngine
from keyengine.errors import quote
from keyengine.explain.engine_settings import with_engine_settings
from keyengine.explain.explanation import Cause
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import LoRA, Media
from keyengine.schema.v2 import record


class Window(NamedTuple):
    """The tokens that one key covers."""

    engine: KeyEngine
    request: Request
    start: int
    end: int

    @classmethod
    def of_span(cls, engine: KeyEngine, request: Request, start: int, end: int) -> "Window":
        return cls(engine, request, start, end + engine.config.lookahead)

    def extras(self) -> dict[bytes, list[EncodedKey]]:
        touching: dict[bytes, list[EncodedKey]] = {}
        for extra in ProducerRunner(self.engine.producers).extras(self.request):
            if extra.start < self.end and (extra.end is None or extra.end > self.start):
                touching.setdefault(record(extra, self.start), []).append(extra)
        return touching


def config_causes(a: Config, b: Config) -> list[Cause]:
    def namespace(config: Config) -> dict[str, Any]:
        return {name: getattr(config, name) for name in NAMESPACE_FIELDS} | {
            "namespace": config.namespace
        }

    def shard(config: Config) -> dict[str, Any]:
        ranks = config.stored_ranks._asdict()
        return {**ranks, "layout": config.layout, "layers": config.layers, "target": config.target}

    causes = [
        *(Cause("namespace", *found) for found in _differences(namespace(a), namespace(b))),
        *(Cause("shard", *found) for found in _differences(shard(a), shard(b))),
    ]
    return [with_engine_settings(cause, a, b) for cause in causes]


def _differences(
    a: Mapping[str, Any], b: Mapping[str, Any], path: str = ""
) -> Iterator[tuple[str, str]]:
    def shown(side: Mapping[str, Any], name: str) -> str:
        if name not in side or (side[name] is None and not path):
            return "unset"
        value = side[name]
        return ascii(value)[:80] if isinstance(value, list | tuple | dict) else quote(value)

    for name in sorted(a.keys() | b.keys()):
        label = path + (name if name.isprintable() else ascii(name))
        if isinstance(a.get(name), Mapping) and isinstance(b.get(name), Mapping):
            yield from _differences(a[name], b[name], f"{label}.")
        elif name not in a or name not in b or values.encode(a[name]) != values.encode(b[name]):
            yield label, f"A has {shown(a, name)}, B has {shown(b, name)}"


def chunk_causes(a: Window, b: Window) -> list[Cause]:
    return [*_token_causes(a, b), *_producer_causes(a, b)]


def _token_causes(a: Window, b: Window) -> Iterator[Cause]:
    ours, theirs = (side.request.tokens[side.start : side.end] for side in (a, b))
    for position, (left, right) in enumerate(zip(ours, theirs, strict=False), a.start):
        if left != right:
            yield Cause("token", f"position {position}", f"A has {left}, B has {right}", position)
            return
    if len(ours) != len(theirs):
        detail = f"A's chunk has {len(ours)} tokens, B's {len(theirs)}"
        yield Cause("length", "tokens", detail, a.start + min(len(ours), len(theirs)))


def _producer_causes(a: Window, b: Window) -> Iterator[Cause]:
    of_a = a.extras()
    of_b = b.extras()
    only_a = _earliest_unmatched(of_a, of_b)
    only_b = _earliest_unmatched(of_b, of_a)
    for producer in sorted(only_a.keys() | only_b.keys()):
        pair = only_a.get(producer), only_b.get(producer)
        position = min(extra.start for extra in pair if extra)
        for field, detail in _describe(producer, a, b, pair, position):
            yield Cause("producer", field, detail, position, producer)


def _earliest_unmatched(
    own: Mapping[bytes, list[EncodedKey]], other: Mapping[bytes, list[EncodedKey]]
) -> dict[str, EncodedKey]:
    """For each producer, the first of its extra keys that the other side lacks."""
    unmatched = [found[0] for key, found in own.items() if len(found) > len(other.get(key, ()))]
    earliest: dict[str, EncodedKey] = {}
    for extra in sorted(unmatched, key=lambda extra: extra.start):
        earliest.setdefault(extra.producer, extra)
    return earliest


def _describe(
    producer: str,
    a: Window,
    b: Window,
    pair: tuple[EncodedKey | None, EncodedKey | None],
    position: int,
) -> list[tuple[str, str]]:
    left = a.request
    right = b.request
    if producer == "mm_hash":
        if all(pair) and (engines := list(_differences(_media_owner(a), _media_owner(b)))):
            return engines
        return _media(_item_of(left, pair[0]), _item_of(right, pair[1]), b.start - a.start)
    if producer == "lora":
        return _loras(left.lora, right.lora)
    if producer == "tags":
        return list(_differences(left.tags, right.tags, "tags."))
    only = "" if all(pair) else f"only {'A' if pair[0] else 'B'}"
    if producer == "cache_salt":
        return [("cache_salt", f"{only} has a salt" if only else "the salts differ (not shown)")]
    if producer == "prompt_embeds":
        detail = f"{only} has an embedding" if only else "the embeddings differ"
        return [("prompt_embeds", f"{detail} at position {position}")]
    # A plugin's value may be made of a salt, so it is not shown.
    plugins = [each for each in a.engine.producers + b.engine.producers if each.name == producer]
    fields = ", ".join(sorted({field for each in plugins for field in each.covers}))
    detail = f"{only} has an extra key" if only else "the extra keys differ"
    return [(fields or "its extra keys", f"{detail} from position {position}")]


def _media_owner(window: Window) -> dict[str, str | None]:
    options = window.engine.config.producer.get("mm_hash", {})
    return {"producer.mm_hash.engine": options.get("engine")}


def _item_of(request: Request, extra: EncodedKey | None) -> Media | None:
    for item in request.mm:
        is_there = extra and (extra.start, extra.end) == (item.offset, item.end)
        # The name of an engine may come before the identifier.
        if extra and is_there and extra.value.endswith(values.encode(item.identifier)):
            return item
    return None


def _media(a: Media | None, b: Media | None, shift: int) -> list[tuple[str, str]]:
    if a is None or b is None:
        lone = a or b
        assert lone is not None
        where = f"{quote(lone.identifier)} at [{lone.offset}, {lone.end})"
        return [("mm", f"only {'A' if a else 'B'} has {where}")]
    ours = {"identifier": a.identifier, "offset": a.offset, "length": a.length}
    offset = a.offset if b.offset == a.offset + shift else b.offset
    theirs = {"identifier": b.identifier, "offset": offset, "length": b.length}
    return list(_differences(ours, theirs, "mm.")) or [
        ("mm.offset", "it lies elsewhere in the segment")
    ]


def _loras(a: LoRA | None, b: LoRA | None) -> list[tuple[str, str]]:
    if a is None or b is None:
        lone = a or b
        assert lone is not None
        return [("lora", f"only {'A' if a else 'B'} has an adapter, {quote(lone.name)}")]
    # The name counts only where neither side has a digest.
    field = "digest" if a.digest or b.digest else "name"
    ours, theirs = ({field: getattr(each, field), "start": each.start} for each in (a, b))
    return list(_differences(ours, theirs, "lora.")) or [
        ("lora.start", "it lies elsewhere in the segment")
    ]
