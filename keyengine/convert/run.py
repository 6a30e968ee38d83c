"""Converts files in order, with a bounded number of bodies at the render server."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO

from keyengine.convert.bodies import Bodies
from keyengine.convert.inputs import FileReader
from keyengine.convert.items import Body, Converted, Item, Known, Origin, Record, Unknown
from keyengine.convert.vllm_log import VLLMLog
from keyengine.errors import LogError, printable
from keyengine.logs.files import InputFile
from keyengine.logs.requests import encode_record

_WAITING_A_THREAD = 4  # so that one slow image does not leave the other threads idle
_MOST_CAUSES = 20
_MOST_LORAS = 1000

Progress = Callable[[str, int, int | None], None]


@dataclass
class Summary:
    requests: int = 0
    unknown_writers: int = 0
    hiding_salts: int = 0
    with_media: int = 0
    # Of the first few causes, how often each came up and where it first did.
    causes: Counter[str] = field(default_factory=Counter)
    first_seen: dict[str, str] = field(default_factory=dict)
    loras_by_name: set[str] = field(default_factory=set)


def convert(
    files: Sequence[InputFile], bodies: Bodies, output: IO[bytes], threads: int, show: Progress
) -> Summary:
    writer = _Writer(output)
    try:
        for converted in _in_order(_items(files, bodies, show), bodies, threads):
            writer.write(converted)
    except (KeyboardInterrupt, LogError):
        # What was written so far must not pass for the whole.
        writer.write(Unknown(Origin("convert"), "it was stopped before the end of its input"))
        raise
    return writer.summary


def _items(files: Sequence[InputFile], bodies: Bodies, show: Progress) -> Iterator[Item]:
    sizes = [file.size for file in files]
    total = None if None in sizes else sum(filter(None, sizes))
    vllm_log = VLLMLog(bodies)  # one for all files, since a rotation can part a request's lines
    count = 0
    bytes_before = 0
    for file in files:
        with file.open() as stream:
            for item in FileReader(file.name, bodies, vllm_log).items(stream):
                count += 1
                show("converting", bytes_before + stream.tell() if total else count, total)
                yield item
        bytes_before += file.size or 0
    yield from vllm_log.finish()


def _in_order(items: Iterable[Item], bodies: Bodies, threads: int) -> Iterator[Converted]:
    window: deque[Converted | Future[Known | Unknown]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            window.append(pool.submit(bodies.convert, item) if isinstance(item, Body) else item)
            if len(window) >= threads * _WAITING_A_THREAD:
                yield _result(window.popleft())
        yield from map(_result, window)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _result(waiting: Converted | Future[Known | Unknown]) -> Converted:
    return waiting.result() if isinstance(waiting, Future) else waiting


class _Writer:
    def __init__(self, output: IO[bytes]) -> None:
        self.summary = Summary()
        self._output = output

    def write(self, converted: Converted) -> None:
        if isinstance(converted, Record):
            self._output.write(converted.line)
            self.summary.requests += converted.requests
        elif isinstance(converted, Unknown):
            self._write_unknown(converted)
        else:
            try:
                self._write_known(converted)
            except LogError as error:
                self._write_unknown(Unknown(converted.origin, str(error)))

    def _write_known(self, known: Known) -> None:
        summary = self.summary
        record = _labels(known.origin) | {"output_unknown": True}
        self._output.write(b"".join([encode_record(record, each) for each in known.requests]))
        for request in known.requests:
            summary.requests += 1
            summary.hiding_salts += known.hides_salt
            summary.with_media += bool(request.mm)
            lora = request.lora
            if lora and lora.digest is None and len(summary.loras_by_name) < _MOST_LORAS:
                summary.loras_by_name.add(lora.name)

    def _write_unknown(self, unknown: Unknown) -> None:
        summary = self.summary
        why = printable(unknown.why)
        where = unknown.origin.where
        self._output.write(
            encode_record(_labels(unknown.origin) | {"unknown_writer": f"{where}: {why}"})
        )
        summary.unknown_writers += 1
        if why in summary.causes or len(summary.causes) < _MOST_CAUSES:
            summary.causes[why] += 1
            summary.first_seen.setdefault(why, where)


def _labels(origin: Origin) -> dict[str, object]:
    request_id = origin.where if origin.request_id is None else origin.request_id
    if isinstance(request_id, str):
        request_id = request_id.encode(errors="backslashreplace").decode()
    return {"request_id": request_id, "timestamp": origin.timestamp}
