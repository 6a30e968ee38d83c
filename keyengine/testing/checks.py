"""The checks of the conformance kit. A failure names the field."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from keyengine.config import DEFAULT_PRODUCERS
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, unknown_name
from keyengine.producers.base import Producer
from keyengine.request import Request
from keyengine.testing.cases import FIELDS, Cases, Pair
from keyengine.testing.other_process import KeysOf, keys_elsewhere, keys_or_none

_Problem = tuple[str, str, str]  # kind, field, what happened
_DROPPED = "DROPPED"


class ConformanceError(AssertionError):
    """`dropped` holds the fields that can cause a wrong hit, and `fields` all that failed."""

    def __init__(self, problems: Sequence[_Problem]) -> None:
        self.dropped = frozenset(field for kind, field, _ in problems if kind == _DROPPED)
        self.fields = frozenset(field for _, field, _ in problems)
        headline = f"the keys drop {', '.join(sorted(self.dropped))}"
        lines = [f"  {kind} {field}: {story}" for kind, field, story in dict.fromkeys(problems)]
        super().__init__(
            "\n".join([headline if self.dropped else "the keys do not conform", *lines])
        )


def check_connector(
    keys_of: KeysOf,
    *,
    chunk_size: int,
    placeholder: int = 9,
    unsupported: Collection[str] = (),
    pairs: Iterable[Pair] = (),
) -> None:
    """Raise `ConformanceError` unless `keys_of` gives safe keys that still hit.

    `keys_of` builds its engine's own request from a `Request`, and returns the name of each full
    chunk. To bypass the cache it raises a `KeyEngineError` or returns None. `unsupported` lists the
    fields that the engine cannot express at all, and `pairs` adds cases.
    """
    known = {*FIELDS, *(field.partition(".")[0] for field in FIELDS)}
    for field in unsupported:
        if field not in known:
            raise ConfigError(unknown_name("field", field, known))

    def is_supported(field: str, *requests: Request) -> bool:
        used = [name for request in requests for name in request.identity_fields()]
        return not {field, field.partition(".")[0], *used} & set(unsupported)

    cases = Cases(chunk_size, placeholder)
    chosen = [pair for pair in cases.pairs() if is_supported(*pair[:3])] + list(pairs)
    problems = list(_check_pairs(keys_of, chosen, chunk_size))
    for field, request, story in cases.untrustworthy():
        if is_supported(field, request):
            keys = keys_or_none(keys_of, request) or []
            if len(keys) > request.mm[0].offset // chunk_size:
                problems.append(("UNSAFE", field, f"{story} got keys; it must bypass the cache"))
    if problems:
        raise ConformanceError(problems)


def check_producer(producer: Producer, pairs: Iterable[Pair], *, chunk_size: int = 8) -> None:
    """Raise `ConformanceError` unless `producer` keys `pairs` as they say, and keeps prefixes.

    It runs in place of the built-in producers whose fields it covers, beside the others.
    """
    given = list(pairs)
    if not any(pair.parts_at is not None for pair in given):
        raise ConfigError("give at least one Pair whose keys must differ")
    for pair in given:
        if min(len(pair.a.tokens), len(pair.b.tokens)) < (pair.parts_at or 0) + chunk_size:
            raise ConfigError(
                f"the Pair for {pair.field} needs a full chunk of tokens after it parts"
            )
    kept = [n for n in DEFAULT_PRODUCERS if n.removesuffix("_hash") not in producer.covers]
    settings = {"model": "m", "kv_dtype": "bfloat16", "chunk_size": chunk_size, "producers": kept}
    prefixes = [
        Pair(
            pair.field,
            whole,
            whole.replace(tokens=whole.tokens[:cut]),
            None,
            "a prompt and its prefix",
        )
        for pair in given
        for whole in (pair.a, pair.b)
        for cut in range(chunk_size, len(whole.tokens), chunk_size)
    ]
    keys_of = partial(_keys_with, settings, producer)
    check_connector(keys_of, chunk_size=chunk_size, pairs=given + prefixes)


def _keys_with(settings: Mapping[str, Any], producer: Producer, request: Request) -> list[str]:
    return KeyEngine(settings, plugins=[producer]).keys(request).texts()


def _check_pairs(keys_of: KeysOf, pairs: Sequence[Pair], chunk_size: int) -> Iterator[_Problem]:
    requests = [request for pair in pairs for request in (pair.a, pair.b)]
    here, again = ([keys_or_none(keys_of, request) for request in requests] for _ in range(2))
    elsewhere = keys_elsewhere(keys_of, requests)
    for index, pair in enumerate(pairs):
        both = slice(2 * index, 2 * index + 2)
        if here[both] != again[both]:
            yield "UNSTABLE", pair.field, "one request gets other keys the second time"
        elif here[both] != elsewhere[both]:
            yield "UNSTABLE", pair.field, "one request gets other keys in another process"
        a, b = here[both]
        if a is None or b is None:
            yield "MISS", pair.field, f"{pair.story}: refused, so nothing is cached"
        elif [len(a), len(b)] != [len(each.tokens) // chunk_size for each in (pair.a, pair.b)]:
            yield "MISS", pair.field, f"{pair.story}: not one key for each chunk of {chunk_size}"
        else:
            yield from _compare(pair, a, b, chunk_size)


def _compare(pair: Pair, a: list[str], b: list[str], chunk_size: int) -> Iterator[_Problem]:
    same = min(len(a), len(b)) if pair.parts_at is None else pair.parts_at // chunk_size
    for chunk, (ours, theirs) in enumerate(zip(a, b, strict=False)):
        if chunk < same and ours != theirs:
            yield "MISS", pair.field, f"{pair.story} must share chunk {chunk}, and do not"
            break
    for chunk in range(same, len(a)):
        if a[chunk] in b:
            yield _DROPPED, pair.field, f"{pair.story} share the key of chunk {chunk}: a wrong hit"
            break
