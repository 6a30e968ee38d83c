"""The lock of a bucket: an object that its holder keeps rewriting, each time on a condition.

Nothing in S3 ends with a process, so a killed holder's lease is waited out. No two clocks are ever
compared: a lease is over when a waiter has watched it unchanged for its length, or when the server
itself says that it is that old.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from keyengine.errors import StoreError
from keyengine.stores.s3_link import S3Link, S3Refusal
from keyengine.stores.s3_names import OWN_PREFIX
from keyengine.stores.s3_objects import age_of

_KEY = f"{OWN_PREFIX}lock"
_RENEWALS = 6  # in one lease's length
_TRUSTED_SHARE = 0.5  # the rest is for requests that are under way when the holder stops


class _Claim(msgspec.Struct):
    holder: str
    seconds: int
    renewal: int = 0  # so that each renewal has a new ETag


class _Seen(NamedTuple):
    claim: _Claim
    etag: str
    age: float  # at least, by the server's clock


def _now() -> float:
    """Unlike `time.monotonic` on Linux, it goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    def __init__(self, link: S3Link, seconds: int) -> None:
        self._link = link
        self._claim = _Claim(secrets.token_hex(16), seconds)
        self._etag = ""
        self._trusted_until = 0.0
        self._process = os.getpid()
        self._renewing = threading.Lock()

    @contextmanager
    def held(self, locked_error: StoreError) -> Iterator[Callable[[], None]]:
        with self._link.failing("lock"):
            if not self._acquire():
                raise locked_error
        stop = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=[stop], daemon=True)
        renewer.start()
        try:
            yield self.check
        finally:
            stop.set()
            renewer.join()
            # If this fails, the lease runs out by itself.
            with suppress(StoreError), self._link.failing("unlock"):
                self.check()
                self._link.call("delete_object", Key=_KEY, IfMatch=self._etag)

    def check(self) -> None:
        if _now() < self._trusted_until:
            return
        with self._link.failing("keep the lock of"):
            is_held = self._renew() if os.getpid() == self._process else self._is_held_by_parent()
        if not is_held:
            raise StoreError(
                f"the lease on the store {self._link.url} ran out, and another process took it; "
                "wait for that one to end, and run again"
            )

    def _acquire(self) -> bool:
        first = self._read()
        if first is None:
            return self._write(None)
        ends = _now() + first.claim.seconds - first.age
        while (left := ends - _now()) > 0:
            time.sleep(min(left, first.claim.seconds / _RENEWALS / 4))
            seen = self._read()
            if seen is None:
                return self._write(None)
            if seen.etag != first.etag:
                return False  # its holder lives
        return self._write(first.etag)

    def _read(self) -> _Seen | None:
        reply = self._link.call_if_there("get_object", _KEY)
        if reply is None:
            return None
        try:
            claim = msgspec.json.decode(reply["Body"], type=_Claim)
        except msgspec.DecodeError:
            claim = _Claim("", self._claim.seconds)
        return _Seen(claim, reply["ETag"], age_of(reply))

    def _write(self, over_etag: str | None) -> bool:
        started = _now()
        self._claim.renewal += 1
        condition = {"IfNoneMatch": "*"} if over_etag is None else {"IfMatch": over_etag}
        try:
            body = msgspec.json.encode(self._claim)
            self._etag = self._link.call("put_object", Key=_KEY, Body=body, **condition)["ETag"]
        except S3Refusal as refusal:
            if not (refusal.is_failed_condition or refusal.is_missing_object):
                raise
            # A write of ours whose reply was lost fails the condition too.
            seen = self._read()
            if seen and seen.claim.holder == self._claim.holder and seen.etag != over_etag:
                return self._write(seen.etag)
            self._trusted_until = 0.0
            return False
        self._trusted_until = started + self._claim.seconds * _TRUSTED_SHARE
        return True

    def _renew(self) -> bool:
        with self._renewing:
            return self._write(self._etag)

    def _keep_renewing(self, stop: threading.Event) -> None:
        while not stop.wait(self._claim.seconds / _RENEWALS):
            # `check` reports an outage, once the lease can no longer be trusted.
            with suppress(StoreError), self._link.failing("keep the lock of"):
                if not self._renew():
                    return

    def _is_held_by_parent(self) -> bool:
        """A forked worker does not renew. It goes on while the lease is its parent's, and young."""
        started = _now()
        seen = self._read()
        claim = self._claim
        if seen is None or seen.claim.holder != claim.holder or seen.age >= claim.seconds:
            return False
        self._trusted_until = started + claim.seconds / _RENEWALS
        return True
