"""Schema 1 to 2. Stores hold no tokens, so the request log says what each entry's new key is."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from keyengine import KeyEngine, Keys, LegacyKeys, Request, RequestError
from keyengine.logs import LogEntry
from keyengine.migration import Context, Ledger, lost_media

FROM_SCHEMA = 1
TO_SCHEMA = 2

Substitution = Literal["0", "none"]  # with 16 bits of each media id, or none


class Chains(Struct):
    """What a re-key needs of a record, be it a whole request or its keys."""

    old: LegacyKeys
    new: Keys | None
    doubt: str  # why the entries past `new` get no name
    may_use_legacy: Callable[[], bool]
    has_media: bool
    lora_has_no_digest: bool
    weaker: Callable[[Substitution], LegacyKeys | None]


def plan(context: Context) -> Ledger:
    engine = context.engine
    if not (engine.clean_for_matches or context.trust_log):
        context.note(
            "Nothing is vouched for, so nothing is promoted. Set legacy.clean_for = "
            f'"{engine.namespace_id}" or pass --trust-log, if what they declare is true.'
        )
    ledger = Ledger(engine)
    try:
        for entry in ledger.read(context):
            read = of_keys if entry.known is None else of_request
            # With no chains, LMCache rejects the request too, so it wrote nothing.
            if (chains := read(engine, entry)) is not None:
                record(context, ledger, entry, chains)
    except BaseException:
        ledger.close()
        raise
    return ledger


def of_request(engine: KeyEngine, entry: LogEntry) -> Chains | None:
    request = entry.known
    assert request is not None
    try:
        old = engine.legacy_keys(request)
    except RequestError:
        return None
    lost = lost_media(request, old.schema) if request.mm else None
    sound_until, doubt = lost or (None, "no_schema_2_key")

    def may_use_legacy() -> bool:
        try:
            return not entry.has_embeds and engine.lost_by_legacy_key(request) is None
        except RequestError:
            return False

    def weaker(substitution: Substitution) -> LegacyKeys:
        return engine.legacy_keys(request if substitution == "0" else request.replace(mm=()), 0)

    return Chains(
        old,
        None if entry.has_embeds else keys_before(engine, request, old, sound_until),
        doubt,
        may_use_legacy,
        has_media=bool(request.mm),
        lora_has_no_digest=request.lora is not None and request.lora.digest is None,
        weaker=weaker,
    )


def of_keys(engine: KeyEngine, entry: LogEntry) -> Chains | None:
    keyed = entry.keyed
    assert keyed is not None
    old = keyed.legacy_keys(engine)
    if old is None:
        return None
    lost = keyed.lost_media.get("1" if old.schema else "0")
    sound_until, doubt = lost or (keyed.length, "no_schema_2_key")
    return Chains(
        old,
        None if entry.has_embeds else keyed.keys(engine, sound_until),
        doubt,
        may_use_legacy=lambda: not entry.has_embeds and keyed.lost is None,
        has_media=keyed.has_media,
        lora_has_no_digest=keyed.lora_has_no_digest,
        weaker=lambda substitution: keyed.legacy_keys(engine, substitution),
    )


def record(context: Context, ledger: Ledger, entry: LogEntry, chains: Chains) -> None:
    is_clean = context.engine.clean_for_matches
    old = chains.old
    is_declared = is_clean and chains.may_use_legacy()
    vouched = context.trust_log or is_declared
    ledger.record(old, chains.new, vouched=vouched, doubt=chains.doubt)
    if is_clean and not is_declared and (old.schema == 1 or not chains.has_media):
        context.note(
            "WARNING: legacy.clean_for declares that no request reached the store whose identity a "
            "legacy key loses, but the log shows some. One that bypassed shows what stock nodes "
            "served too. Phase 'dual' could serve their KV to others, and a re-key promote it."
        )
    if entry.bypassed:
        return
    if chains.lora_has_no_digest:
        fix = "give --lora-digests" if entry.keyed is None else "a keys-only log cannot be mapped"
        context.note(
            "The log names adapters without a digest. Their entries are keyed by name, and an "
            f"engine that passes digests will never hit them: {fix}."
        )
    if entry.output_unknown and not chains.may_use_legacy() and parts_in_its_tail(entry, old):
        context.note(
            "WARNING: the log lacks what its requests generated, and some have identity that "
            "begins after their last whole chunk. If the stock nodes stored generated tokens "
            "(save_decode_cache, or an MP server), such a request may have written an entry that "
            "the log shows as a later turn's, under another adapter or tenant."
        )
    if chains.has_media:
        suspect_weaker_keys(context, ledger, chains)


def parts_in_its_tail(entry: LogEntry, old: LegacyKeys) -> bool:
    """Whether the request's entries look like a plain request's, though the next would not."""
    if not old.spans or entry.known is None:
        return not old.spans
    _, end = old.spans[-1]
    lora = entry.known.lora
    return (lora is not None and lora.start >= end) or any(
        item.offset >= end for item in entry.known.mm
    )


def suspect_weaker_keys(context: Context, ledger: Ledger, chains: Chains) -> None:
    """The SDK and TensorRT-LLM paths substitute nothing, and releases up to 0.5.4 use 16 bits.

    A log does not say which path served a request. Only its entry in the store shows that it
    substituted as configured. A keys-only record with tags or a salt cannot name that entry.
    """
    config = context.engine.config
    old = chains.old
    bare = chains.weaker("none")
    narrow = chains.weaker("0")
    assert bare is not None and narrow is not None  # LMCache takes all three or none
    keeps = config.kv_group_keeps
    # A group that keeps a window or a state is not stored for every chunk.
    group = keeps.index("all") if "all" in keeps else 0
    names = old.for_shard(layer=0 if config.layers else None, group=group)
    unchanged = set(bare.hashes)
    with_media = [at for at, chunk_hash in enumerate(old.hashes) if chunk_hash not in unchanged]
    firmly = not (with_media and context.store.contains([names[with_media[0]]])[0])
    ledger.suspect(bare, beside=old, doubt="media_unsubstituted", firmly=firmly)
    ledger.suspect(narrow, beside=old, doubt="media_16_bit", firmly=firmly)


def keys_before(
    engine: KeyEngine, request: Request, old: LegacyKeys, limit: int | None
) -> Keys | None:
    """The schema 2 keys of the longest prefix within `limit` tokens that is not refused.

    One odd image must not cost every other request the system prompt that they share with it.
    """

    def attempt(cut: int | None) -> Keys | None:
        prefix = request
        if cut is not None and cut < len(request.tokens):
            media = [item for item in request.mm if item.offset < cut]
            prefix = request.replace(tokens=request.tokens[:cut], mm=media)
        try:
            return engine.keys(prefix)
        except RequestError:
            return None

    if (keys := attempt(limit)) is not None:
        return keys
    refused = len(request.tokens) if limit is None else limit
    cuts = [end for _, end in old.spans if end < refused]
    accepted = bisect_left(cuts, True, key=lambda cut: attempt(cut) is None)
    return attempt(cuts[accepted - 1]) if accepted else None
