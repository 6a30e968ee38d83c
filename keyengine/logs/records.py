"""Turns one JSON record into entries. An unknown field is refused, since it may be identity."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from keyengine.errors import KeyEngineError, LogError, printable, quote
from keyengine.logs import fields, foreign
from keyengine.logs.entry import LogEntry, Outcome
from keyengine.logs.gaps import Continuity, Stamp, gap_entry
from keyengine.logs.keyed import Keyed
from keyengine.logs.plain import plain_entry
from keyengine.logs.requests import REQUEST_FIELDS, read_request
from keyengine.logs.traces import TRACE_FIELDS, Conversation, Trace, is_conversation

_OF_ANY = frozenset(["request_id", "timestamp", "started", "writer"])
_OF_SERVED = _OF_ANY | {
    *("bypassed", "prompt_embeds", "outcome", "output_unknown"),
    *("namespace", "layout", "target"),
}
_OF_REQUEST = _OF_SERVED | REQUEST_FIELDS
_OF_TRACE = _OF_REQUEST | TRACE_FIELDS
_OF_KEYED = _OF_SERVED | {"keyed"}
_OF_UNKNOWN_WRITER = _OF_SERVED | {"unknown_writer"}
_OF_GAP = _OF_ANY | {"dropped", "gap"}
_LONGEST_REASON = 400


def count_entries(text: str) -> int:
    """Only a conversation and a writer's note give other than one."""
    if '"requests"' in text or ('"writer"' in text[:60] and len(text) < 400):
        with suppress(KeyEngineError):
            record = fields.decode(text)
            if is_conversation(record):
                return len(Conversation(record).turns)
            return int(not _is_note(record, fields.read_as(record, "writer", Stamp)))
    return 1


def _is_note(record: dict[str, Any], stamp: Stamp | None) -> bool:
    """It only says that a writer has ended."""
    return stamp is not None and bool(stamp.closed or stamp.ends) and record.keys() <= _OF_ANY


class RecordParser:
    """For the records of one file."""

    def __init__(
        self,
        waived: Collection[str] = (),
        block_size: int | None = None,
        source: str | None = None,
        continuity: Continuity | None = None,
    ) -> None:
        self.source = source
        self._waived = waived
        self._trace = Trace(block_size)
        self._continuity = continuity or Continuity()
        self._other_formats: set[foreign.Format] = set()

    def entries(self, line: int, text: str) -> Iterable[LogEntry]:
        if entry := plain_entry(line, text, self.source, self._continuity):
            return [entry]
        try:
            record = fields.decode(text)
        except LogError as error:
            other = foreign.format_of_text(text)
            if other is None and self._other_formats and not text.startswith("{"):
                return []  # a banner, a traceback or a row of the file that was named
            return self._failure(line, None, error, other)
        request_id = None
        try:
            request_id = fields.read_request_id(record.get("request_id"))
            if is_conversation(record):
                return self._turns(line, Conversation(record))
            return self._entries(line, request_id, record)
        except KeyEngineError as error:
            return self._failure(line, request_id, error, foreign.format_of_record(record))

    def _failure(
        self,
        line: int,
        request_id: str | int | None,
        error: KeyEngineError,
        other: foreign.Format | None,
    ) -> list[LogEntry]:
        if other is not None:
            if other in self._other_formats:
                return []
            self._other_formats.add(other)
            error = other.refusal()
        return [LogEntry(line, request_id, error=error, source=self.source)]

    def _turns(self, line: int, conversation: Conversation) -> Iterator[LogEntry]:
        for number, turn in enumerate(conversation.turns, 1):
            name = f"{conversation.name}:{number}"
            try:
                request = conversation.request(turn, number)
                timestamp = fields.read_time(turn, "t")
            except KeyEngineError as error:
                yield LogEntry(line, name, error=error, source=self.source)
            else:
                yield LogEntry(line, name, request, timestamp=timestamp, source=self.source)

    def _entries(
        self, line: int, request_id: str | int | None, record: dict[str, Any]
    ) -> list[LogEntry]:
        timestamp = fields.read_time(record, "timestamp")
        if stamp := fields.read_as(record, "writer", Stamp):
            self._continuity.note(stamp, timestamp, line, self.source)
            if _is_note(record, stamp):
                return []
        started = fields.read_time(record, "started")
        if record.get("dropped") is not None:
            return [self._gap(line, record, started, timestamp)]
        entry = LogEntry(
            line,
            request_id,
            **self._content(record),
            timestamp=timestamp,
            bypassed=fields.read_flag(record, "bypassed"),
            has_embeds=fields.read_flag(record, "prompt_embeds"),
            source=self.source,
            namespace=fields.read_as(record, "namespace", str),
            outcome=fields.read_as(record, "outcome", Outcome),
            started=started,
            output_unknown=fields.read_flag(record, "output_unknown"),
            layout=fields.read_as(record, "layout", str),
            target=fields.read_as(record, "target", str),
        )
        return [entry]

    def _content(self, record: dict[str, Any]) -> dict[str, Any]:
        if record.get("keyed") is not None:
            self._allow(record, _OF_KEYED)
            problem = "the record holds keys only, which serve audit and migrate"
            keyed = fields.read_as(record, "keyed", Keyed)
            return {"keyed": keyed, "error": LogError(problem, reason="keys_only")}
        if record.get("unknown_writer") is not None:
            self._allow(record, _OF_UNKNOWN_WRITER)
            why = fields.read_as(record, "unknown_writer", str) or "no reason is given"
            problem = f"the request's tokens are unknown: {printable(why[:_LONGEST_REASON])}"
            return {"unknown_writer": why, "error": LogError(problem, reason="unknown_writer")}
        if record.get("hash_ids") is not None:
            self._allow(record, _OF_TRACE)
            return {"known": self._trace.request(record, self._waived)}
        self._allow(record, _OF_TRACE if "hash_ids" in record else _OF_REQUEST)
        return {"known": read_request(record, self._waived)}

    def _gap(
        self, line: int, record: dict[str, Any], started: float | None, timestamp: float | None
    ) -> LogEntry:
        self._allow(record, _OF_GAP)
        dropped = record["dropped"]
        if type(dropped) is not int or not 0 < dropped < 2**63:
            raise LogError(f"dropped is {quote(dropped)}; give the number of lost requests")
        cause = fields.read_as(record, "gap", str) or "no reason is given"
        return replace(gap_entry(line, cause, dropped, started, timestamp), source=self.source)

    def _allow(self, record: dict[str, Any], known: frozenset[str]) -> None:
        if not known.issuperset(record):
            fields.refuse_unknown(record, known, "", self._waived)
