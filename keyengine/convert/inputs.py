"""Finds out what each line of a file is."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec

from keyengine._util.textfile import READ_ERRORS, open_text
from keyengine.convert.bodies import CHAT, COMPLETION, Bodies
from keyengine.convert.items import Body, Item, Origin, Record, Unknown
from keyengine.convert.vllm_lines import message_in
from keyengine.convert.vllm_log import VLLMLog
from keyengine.errors import KeyEngineError, LogError, quote
from keyengine.logs import fields, foreign
from keyengine.logs.framing import Frame, frames
from keyengine.logs.reader import read_failure
from keyengine.logs.records import RecordParser

_ID_FIELDS = ("custom_id", "request_id")
_OF_AN_ENVELOPE = frozenset([*_ID_FIELDS, "method", "url", "body", "timestamp"])
# As `kubectl logs --timestamps` and container runtimes put it first. vLLM's own has no year.
_LEADING_TIME = re.compile(r"\d{4}-\d\d-\d\dT[0-9:.]+(?:Z|[+-]\d\d:\d\d)")
_NOT_A_REQUEST = "the line is no request body, no line of a batch file and no line of vLLM's log"
_NO_REQUESTS = (
    "vLLM's log shows no request; it does with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG"
)


class FileReader:
    def __init__(self, name: str, bodies: Bodies, vllm_log: VLLMLog) -> None:
        self._name = name
        self._waived = bodies.waived
        self._vllm_log = vllm_log
        self._parser = RecordParser(bodies.waived)
        self._is_in_vllm_log = False
        self._has_request_lines = False
        # Lines of text that are passed over if vLLM's log follows, as it does a banner.
        self._stray_lines: list[int] = []

    def items(self, stream: IO[bytes]) -> Iterator[Item]:
        line = 0
        try:
            for frame in frames(open_text(stream)):
                line = frame.line
                yield from self._items_of(frame)
        except READ_ERRORS as error:
            yield Unknown(self._origin(line + 1), str(read_failure(error)))
        yield from self._strays()
        if self._is_in_vllm_log and not self._has_request_lines:
            yield Unknown(self._origin(1), _NO_REQUESTS)

    def _origin(self, line: int) -> Origin:
        return Origin(f"{self._name}, line {line}")

    def _strays(self) -> Iterator[Unknown]:
        lines = self._stray_lines
        self._stray_lines = []
        for line in lines:
            yield Unknown(self._origin(line), _NOT_A_REQUEST)

    def _items_of(self, frame: Frame) -> Iterator[Item]:
        origin = self._origin(frame.line)
        if frame.problem is not None:
            yield Unknown(origin, frame.problem)
            return
        if not frame.text.startswith("{"):
            yield from self._of_text(frame.line, frame.text, frame.text, is_logged=False)
            return
        try:
            record = fields.decode(frame.text)
            if (text := foreign.logged_line(record)) is not None:
                yield from self._of_text(frame.line, text, record.get("time"), is_logged=True)
                return
            self._is_in_vllm_log = False
            yield from self._strays()
            origin = _with_labels(origin, record)
            yield self._of_record(origin, frame, record)
        except KeyEngineError as error:
            yield from self._strays()
            yield Unknown(origin, str(error))

    def _of_text(self, line: int, text: str, time: object, *, is_logged: bool) -> Iterator[Item]:
        message = message_in(text)
        if message or is_logged or foreign.format_of_text(text) is foreign.VLLM_LOG:
            self._is_in_vllm_log = True
            self._stray_lines.clear()
        if message is not None:
            self._has_request_lines = True
            origin = self._origin(line)._replace(timestamp=_leading_time(time))
            yield from self._vllm_log.read(origin, message)
        elif not self._is_in_vllm_log:
            self._stray_lines.append(line)

    def _of_record(self, origin: Origin, frame: Frame, record: dict[str, Any]) -> Item:
        other = foreign.format_of_record(record)
        if other is foreign.BODY:
            return Body(origin, record)
        if "body" in record:
            return self._of_envelope(origin, record)
        if other is not None:
            raise LogError(f"this is {other.name}, which holds no prompts")
        entries = list(self._parser.entries(frame.line, frame.text))
        for entry in entries:
            if entry.unknown_writer is not None:
                return Unknown(origin, entry.unknown_writer)
            if entry.is_unreadable:
                is_log = not record.keys().isdisjoint(("tokens", "prompt_token_ids", "hash_ids"))
                raise LogError(str(entry.error) if is_log else _NOT_A_REQUEST)
        return Record(msgspec.json.encode(record) + b"\n", sum(not each.gap for each in entries))

    def _of_envelope(self, origin: Origin, record: dict[str, Any]) -> Body:
        fields.refuse_unknown(record, _OF_AN_ENVELOPE, "", self._waived)
        body = record["body"]
        if isinstance(body, str):
            body = fields.decode(body)
        if not isinstance(body, dict) or body.keys().isdisjoint(("messages", "prompt")):
            raise LogError("the body is neither a chat's nor a completion's")
        endpoint = CHAT if "messages" in body else COMPLETION
        url = record.get("url", endpoint)
        if not (isinstance(url, str) and url.partition("?")[0].rstrip("/").endswith(endpoint)):
            raise LogError(
                f"the url is {quote(url)}, and the body is converted only for {endpoint}"
            )
        return Body(origin, body)


def _with_labels(origin: Origin, record: dict[str, Any]) -> Origin:
    given = next((record[name] for name in _ID_FIELDS if record.get(name) is not None), None)
    origin = origin._replace(request_id=fields.read_request_id(given))
    return origin._replace(timestamp=fields.read_time(record, "timestamp"))


def _leading_time(text: object) -> float | None:
    if isinstance(text, str) and (found := _LEADING_TIME.match(text)):
        with suppress(LogError):
            return fields.read_time({"time": found[0]}, "time")
    return None
