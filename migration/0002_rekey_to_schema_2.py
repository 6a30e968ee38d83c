"""Schema 1 to 2. Stores hold no tokens, so the request log says what each entry's new key is."""

from bisect import bisect_left
from contextlib import suppress

from keyengine import KeyEngine, Keys, LegacyKeys, Request, RequestError
from keyengine.logs import LogEntry
from keyengine.migration import Context, Ledger, lost_media

FROM_SCHEMA = 1
TO_SCHEMA = 2


def plan(context: Context) -> Ledger:
    engine = context.engine
    if not (engine.clean_for_matches or context.trust_log):
        context.note(
            "Nothing is vouched for, so nothing is promoted. Set legacy.clean_for = "
            f'"{engine.namespace_id}" or pass --trust-log, if what they declare is true.'
        )
    ledger = Ledger(engine)
    for entry in context.requests():
        assert entry.known is not None
        ledger.saw(entry.known, entry.timestamp)
        if not entry.bypassed:
            record(context, ledger, entry, entry.known)
    return ledger


def record(context: Context, ledger: Ledger, entry: LogEntry, request: Request) -> None:
    engine = context.engine
    is_clean = context.engine.clean_for_matches
    try:
        old = engine.legacy_keys(request)
    except RequestError:
        return  # LMCache rejects it too, so it wrote nothing
    sound_until, doubt = lost_media(request, old.schema) or (len(request.tokens), "no_schema_2_key")
    new = None if entry.has_embeds else keys_before(engine, request, old, sound_until)

    may_use_legacy = False
    with suppress(RequestError):
        may_use_legacy = not entry.has_embeds and engine.lost_by_legacy_key(request) is None
    if is_clean and not may_use_legacy and (old.schema == 1 or not request.mm):
        context.note(
            "WARNING: legacy.clean_for declares that no request reached the store whose identity a "
            "legacy key loses, but the log shows some. Phase 'dual' could serve their KV to others."
        )
    if request.lora is not None and request.lora.digest is None:
        context.note(
            "The log names adapters without a digest. Their entries are keyed by name, and an "
            "engine that passes digests will never hit them: give --lora-digests."
        )
    ledger.record(old, new, vouched=context.trust_log or (is_clean and may_use_legacy), doubt=doubt)

    if request.mm:
        suspect_weaker_keys(context, ledger, request, old)


def suspect_weaker_keys(
    context: Context, ledger: Ledger, request: Request, old: LegacyKeys
) -> None:
    """The SDK and TensorRT-LLM paths substitute nothing, and releases up to 0.5.4 use 16 bits.

    A log does not say which path served a request. Only its entry in the store shows that it
    substituted as configured.
    """
    engine = context.engine
    bare = engine.legacy_keys(request.replace(mm=()))
    keeps = engine.config.kv_group_keeps
    # A group that keeps a window or a state is not stored for every chunk.
    group = keeps.index("all") if "all" in keeps else 0
    names = old.for_shard(layer=0 if engine.config.layers else None, group=group)
    unchanged = set(bare.hashes)
    with_media = [at for at, chunk_hash in enumerate(old.hashes) if chunk_hash not in unchanged]
    firmly = not (with_media and context.store.contains([names[with_media[0]]])[0])
    ledger.suspect(bare, beside=old, doubt="media_unsubstituted", firmly=firmly)
    ledger.suspect(engine.legacy_keys(request, 0), beside=old, doubt="media_16_bit", firmly=firmly)


def keys_before(engine: KeyEngine, request: Request, old: LegacyKeys, limit: int) -> Keys | None:
    """The schema 2 keys of the longest prefix within `limit` tokens that is not refused.

    One odd image must not cost every other request the system prompt that they share with it.
    """

    def attempt(cut: int) -> Keys | None:
        prefix = request
        if cut < len(request.tokens):
            media = [item for item in request.mm if item.offset < cut]
            prefix = request.replace(tokens=request.tokens[:cut], mm=media)
        try:
            return engine.keys(prefix)
        except RequestError:
            return None

    if (keys := attempt(limit)) is not None:
        return keys
    cuts = [end for _, end in old.spans if end < limit]
    accepted = bisect_left(cuts, True, key=lambda cut: attempt(cut) is None)
    return attempt(cuts[accepted - 1]) if accepted else None
