"""The quick way to read the usual record, which is most of the time of an audit or a migration.

It gives what `RecordParser` would give, or else nothing: every doubt and every error is left to it.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from keyengine.errors import KeyEngineError
from keyengine.kernel import PACKS_IN_C, native
from keyengine.logs.entry import LogEntry, Outcome
from keyengine.logs.gaps import Continuity, Stamp
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media

_TOKENS = re.compile(r'"tokens": ?\[')
_Seconds = Annotated[float, Meta(ge=0, le=1e11)]


class _Plain(Struct, forbid_unknown_fields=True, gc=False):
    tokens: tuple[()]  # they are cut out of the text first
    request_id: str | int | None = None
    timestamp: _Seconds | None = None
    started: _Seconds | None = None
    mm: list[Media] | None = None
    lora: LoRA | str | None = None
    cache_salt: str | None = None
    tags: dict[str, Any] | None = None
    bypassed: bool = False
    output_unknown: bool = False
    namespace: str | None = None
    layout: str | None = None
    target: str | None = None
    outcome: Outcome | None = None
    writer: Stamp | None = None


_decode = msgspec.json.Decoder(_Plain).decode
_decode_any = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def plain_entry(
    line: int, text: str, source: str | None, continuity: Continuity
) -> LogEntry | None:
    found = _TOKENS.search(text) if PACKS_IN_C else None
    if found is None:
        return None
    start = found.end() - 1
    end = text.find("]", start) + 1
    rest = f"{text[:start]}[]{text[end:]}"
    try:
        # No Python object is made for a token.
        packed = native.pack_json(text[start:end].encode())
        if packed is None:
            return None
        record = _decode(rest)
        colons = _encode(_decode_any(rest)).count(b":")
        request = Request.from_packed(
            packed, mm=record.mm, lora=record.lora, cache_salt=record.cache_salt, tags=record.tags
        )
    except (msgspec.DecodeError, KeyEngineError, ValueError, RecursionError):
        return None
    # A name that stands twice leaves the text with more colons than the record. An escape could
    # hide one.
    if rest.count(":") != colons or "\\" in rest:
        return None
    if record.writer is not None:
        continuity.note(record.writer, record.timestamp, line, source)
    return LogEntry(
        line,
        record.request_id,
        request,
        timestamp=record.timestamp,
        bypassed=record.bypassed,
        source=source,
        namespace=record.namespace,
        outcome=record.outcome,
        started=record.started,
        output_unknown=record.output_unknown,
        layout=record.layout,
        target=record.target,
    )
