"""The connection to one bucket. It backs off when throttled, and its errors hold no secret."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from keyengine._util.redact import without_credentials
from keyengine.errors import StoreError, printable

_THREADS = 16
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_TRIES_WITHOUT_A_REPLY = 3
_NO_REPLY = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_THROTTLED = (429, 503)
_PASSING_STATUSES = (*_THROTTLED, 500, 502, 504)
_PASSING_CODES = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout")
_HINTS = {
    403: "check the credentials, and that they allow this and s3:ListBucket",
    501: "this server lacks something that keyengine needs of S3",
    **dict.fromkeys(_THROTTLED, "it stayed throttled or unavailable; try again later"),
}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class S3Refusal(Exception):
    """An error reply. It leaves out S3's own message, which can quote a name or an access key."""

    def __init__(self, operation: str, status: int, code: str) -> None:
        hint = f"; {_HINTS[status]}" if status in _HINTS else ""
        said = "" if code == str(status) else f" {printable(code)}"
        super().__init__(f"{operation} gave {status}{said}{hint}")
        self.status = status
        self.code = code

    @property
    def is_missing_object(self) -> bool:
        return self.status == 404 and self.code != "NoSuchBucket"

    @property
    def is_failed_condition(self) -> bool:
        return self.status == 412

    @property
    def may_pass(self) -> bool:
        return self.status in _PASSING_STATUSES or self.code in _PASSING_CODES


class _Connections:
    """What a forked child cannot share with its parent."""

    def __init__(self, timeout: float) -> None:
        self.process = os.getpid()
        # botocore's retries count attempts, and may take minutes. Ours keep to the timeout.
        config = Config(
            connect_timeout=min(timeout, 5.0),
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=2 * _THREADS,
            # Many servers other than AWS's reject the checksums that are optional.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = boto3.session.Session().client("s3", config=config)
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="keyengine-s3")


class Backoff:
    """Pauses that double, with jitter, until `seconds` have passed."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._longest = _FIRST_PAUSE_SECONDS

    def next_pause(self) -> float | None:
        pause = random.uniform(self._longest / 2, self._longest)
        self._longest = min(2 * self._longest, _LONGEST_PAUSE_SECONDS)
        return pause if time.monotonic() + pause < self._deadline else None


class S3Link:
    def __init__(self, bucket: str, timeout: float) -> None:
        self.bucket = bucket
        self.url = f"s3://{bucket}"
        self.timeout = timeout
        self._quiet_until = 0.0
        self._reconnecting = threading.Lock()
        with self.failing("open"):
            self._of_last_process = _Connections(timeout)

    @property
    def _connections(self) -> _Connections:
        if self._of_last_process.process != os.getpid():
            with self._reconnecting:
                if self._of_last_process.process != os.getpid():
                    self._of_last_process = _Connections(self.timeout)
        return self._of_last_process

    def call(self, operation: str, **arguments: Any) -> Any:
        """One request, repeated while its failure may pass. A reply's `Body` is read whole."""
        backoff = Backoff(self.timeout)
        tries_left = _TRIES_WITHOUT_A_REPLY
        while True:
            time.sleep(max(self._quiet_until - time.monotonic(), 0))
            try:
                return self._call_once(operation, arguments)
            except S3Refusal as refusal:
                pause = backoff.next_pause()
                if pause is None or not refusal.may_pass:
                    raise
                if refusal.status in _THROTTLED:  # every thread waits, or the others keep it busy
                    self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
            except _NO_REPLY:
                pause = backoff.next_pause()
                tries_left -= 1
                if pause is None or not tries_left:
                    raise
            time.sleep(pause)

    def _call_once(self, operation: str, arguments: dict[str, Any]) -> Any:
        try:
            reply = getattr(self._connections.client, operation)(Bucket=self.bucket, **arguments)
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = error.response.get("Error", {}).get("Code") or str(status)
            raise S3Refusal(error.operation_name, status, code) from None
        if "Body" in reply:
            reply["Body"] = reply["Body"].read()
        return reply

    def call_if_there(self, operation: str, key: str) -> Any:
        """None if there is no such object."""
        try:
            return self.call(operation, Key=key)
        except S3Refusal as refusal:
            if not refusal.is_missing_object:
                raise
        return None

    def each(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """`work` for many items at once. It must not call `each` itself."""
        if len(items) < 2:
            return list(map(work, items))
        started = [self._connections.threads.submit(work, item) for item in items]
        try:
            return [future.result() for future in started]
        finally:
            # Nothing may still be writing once the caller has given up its lock.
            for future in [future for future in started if not future.cancel()]:
                future.exception()

    @contextmanager
    def failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (S3Refusal, exceptions.BotoCoreError, ValueError) as error:
            raise StoreError(
                f"cannot {action} the store {self.url}: {self._cause(error)}"
            ) from None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, _NO_REPLY):  # its text has the object's URL, which can hold a salt
            endpoint = self._connections.client.meta.endpoint_url
            return without_credentials(f"no answer from {endpoint} ({type(error).__name__})")
        return without_credentials(str(error))

    def close(self) -> None:
        if self._of_last_process.process == os.getpid():
            self._of_last_process.threads.shutdown()
            self._of_last_process.client.close()
