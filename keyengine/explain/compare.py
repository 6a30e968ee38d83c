"""Finds the first chunk at which two requests' keys part."""

from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, RequestError
from keyengine.explain.causes import Window, chunk_causes, config_causes
from keyengine.explain.explanation import Cause, Explanation, Side
from keyengine.key import Keys, end_of, no_keys
from keyengine.legacy.plan import Plan
from keyengine.request import Request
from keyengine.request.request import check_request


def explain(
    engine: KeyEngine,
    request: Request | None = None,
    other: Request | None = None,
    *,
    other_engine: KeyEngine | None = None,
) -> Explanation:
    """Compare side A, `request` under `engine`, with side B.

    B is `other` under `other_engine`; either may be left out to stay as in A. With no request,
    only the configs are compared.
    """
    engines = engine, engine if other_engine is None else other_engine
    if not all(hasattr(each, "stored_names") for each in engines):
        raise ConfigError("explain takes a KeyEngine first, and another as other_engine")
    for given in (request, other):
        if given is not None:
            check_request(given)
    requests = request or Request(()), other or request or Request(())
    causes = config_causes(engines[0].config, engines[1].config)
    chains: list[Keys] = []
    for name, keyer, each in zip("AB", engines, requests, strict=True):
        try:
            chains.append(keyer.keys(each))
        except RequestError as error:
            chains.append(no_keys(keyer.scope))
            causes.append(Cause("refused", f"request {name}", str(error)))

    names = [
        keyer.stored_names(keys.for_shard(layer=0 if keyer.config.layers else None))
        for keyer, keys in zip(engines, chains, strict=True)
    ]
    common = set(names[0]) & set(names[1])
    a, b = (
        Side(
            len(each.tokens),
            keys.spans,
            [name in common for name in own],
            [(item.offset, item.end) for item in each.mm],
        )
        for each, keys, own in zip(requests, chains, names, strict=True)
    )
    # Under a chain these two are the same chunk. Segments may stand in another order.
    lone = [side.is_shared.index(False) for side in (a, b) if False in side.is_shared]
    first = lone[0] if len(lone) == 2 else None
    if first is not None and engines[0].config.chunk_size == engines[1].config.chunk_size:
        windows = [
            Window.of_span(keyer, each, *side.spans[at])
            for keyer, each, side, at in zip(engines, requests, (a, b), lone, strict=True)
        ]
        causes += chunk_causes(*windows)
    elif first is None and request is not None and not any(c.kind == "refused" for c in causes):
        causes += end_causes(a, b)
    if not any(cause.kind == "refused" for cause in causes):
        causes += _phase_causes(*map(KeyEngine.plan, engines, requests))
    return Explanation(len(common), first, causes, a, b)


def _phase_causes(a: Plan, b: Plan) -> list[Cause]:
    """The strips compare schema 2 keys, but the phase decides which keys are really used."""
    causes = [
        Cause(
            "phase", f"request {name}", f"it bypasses the cache: no legacy key ({plan.no_legacy})"
        )
        for name, plan in (("A", a), ("B", b))
        if not plan.reads
    ]
    for names, reader, writer in (("AB", a, b), ("BA", b, a)):
        reads, writes = ({chain.schema for chain in own} for own in (reader.reads, writer.writes))
        if reads and writes and not reads & writes:
            detail = f"{names[0]} reads schema {min(reads)}, and {names[1]} writes {min(writes)}"
            causes.append(Cause("phase", "phase", detail))
    return causes


def end_causes(a: Side, b: Side) -> list[Cause]:
    """Why a request misses although no keys differ: one side has no key for those tokens."""
    keyed = [end_of(side.spans) for side in (a, b)]
    if keyed == [a.token_count, b.token_count] and all(a.is_shared + b.is_shared):
        return []
    detail = (
        f"A has keys for {keyed[0]:,} of its {a.token_count:,} tokens, B for {keyed[1]:,} of "
        f"{b.token_count:,}; the tokens after a request's last key are never cached"
    )
    return [Cause("length", "tokens", detail, min(keyed))]
