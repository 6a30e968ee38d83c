import os
import time
from typing import Self

from keyengine.logs.appending import AppendedFile
from keyengine.logs.requests import encode_record
from keyengine.request import Request


class LogWriter:
    """Appends requests to a log. The file holds prompts and salts, so only its owner may read it.

    Each record is one append, so threads and processes on one host can share a file. After a
    rotation it writes to the file that `path` names then.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = AppendedFile(path)

    def write(
        self, request: Request, *, request_id: str | None = None, bypassed: bool = False
    ) -> None:
        """Record `request` now. `bypassed` says that it wrote no legacy entry."""
        record = {"request_id": request_id or None, "timestamp": time.time(), "bypassed": bypassed}
        self._file.append(encode_record(record, request))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
