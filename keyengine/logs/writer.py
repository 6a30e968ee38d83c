import os
import time
from typing import Any, Self

import msgspec

from keyengine.errors import LogError
from keyengine.request import Request
from keyengine.request.values import snapshot


class LogWriter:
    """Appends requests to a log. The file holds prompts and salts, so only its owner may read it.

    Each record is one append, so threads and processes on one host can share a file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            self._file = os.fdopen(descriptor, "r+b", buffering=0)
            size = os.fstat(descriptor).st_size
            # A record that a crash cut short must not spoil the next one too.
            self._mid_line = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        except OSError as error:
            raise LogError(f"cannot open the log {self._path!r}: {error.strerror}") from None

    def write(
        self, request: Request, *, request_id: str | None = None, bypassed: bool = False
    ) -> None:
        """Record `request` now. `bypassed` says that it wrote no legacy entry."""
        record: dict[str, Any] = {
            "request_id": request_id,
            "timestamp": time.time(),
            "mm": request.mm,
            "lora": request.lora,
            "cache_salt": request.cache_salt,
            "tags": dict(request.tags),
            "request_configs": dict(request.request_configs),
            "extra": dict(request.extra),
            "prompt_embeds": request.prompt_embeds is not None,
            "bypassed": bypassed,
        }
        present = {name: value for name, value in record.items() if value}
        try:
            line = msgspec.json.encode(present | {"tokens": request.tokens.tolist()}) + b"\n"
            for name in present.keys() & {"tags", "extra"}:
                if msgspec.json.decode(msgspec.json.encode(record[name])) != snapshot(record[name]):
                    raise TypeError(f"JSON would change a value in {name}")
        except (TypeError, ValueError, RecursionError) as error:
            raise LogError(f"the request cannot be logged: {error}") from None
        self._append(line)

    def _append(self, line: bytes) -> None:
        data = b"\n" + line if self._mid_line else line
        try:
            self._mid_line = self._file.write(data) != len(data)
        except OSError as error:
            raise LogError(f"cannot write the log {self._path!r}: {error.strerror}") from None
        if self._mid_line:
            raise LogError(f"cannot write the log {self._path!r}: the disk is full")

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
