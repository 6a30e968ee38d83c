"""The MP connector's lookups. Each locks chunks on the server, and none may be left so."""

import logging
import threading
import time
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

from keyengine.key import KeyChain
from keyengine.targets.lmcache_mp import address_of

_logger = logging.getLogger("keyengine")
_POLL_SECONDS = 0.01
_LOCK_SECONDS = 300  # by then the server has dropped the locks by itself
_CLOSE_SECONDS = 5


class WireAddress(NamedTuple):
    model: str
    salt: str
    tokens: bytes  # big-endian, as the server reads them


def wire_address(keys: KeyChain, chunk_size: int) -> WireAddress:
    model, salt, packed = address_of(keys, chunk_size)
    tokens = array("I", packed)
    tokens.byteswap()
    return WireAddress(model, salt, tokens.tobytes())


@dataclass
class _Abandoned:
    deadline: float
    ends_session: bool = False


class MPLookups:
    """The server unlocks only a lookup that has answered, and ending its session unlocks nothing.

    So a thread follows each lookup that is given up early: an idle engine takes no more steps.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self._asked: dict[str, WireAddress] = {}
        self._abandoned: dict[str, _Abandoned] = {}
        self._follower: threading.Thread | None = None
        self._lock = threading.Lock()  # LMCache's client holds one model name at a time

    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        server = self._server
        with self._lock:
            if session not in self._asked:
                address = wire_address(keys, server.lmcache_tokens_per_chunk)
                self._asked[session] = address
                server.model_name = address.model
                server.maybe_submit_lookup_request(session, address.tokens, address.salt, options)
            hit: int | None = server.check_lookup_result(session)
        return hit

    def unlock_tail(self, session: str, start: int, end: int) -> None:
        with self._lock:
            self._unlock(session, start, end)

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        with self._lock:
            if unlock is not None:
                self._forget(session, unlock)
                return
            self._abandoned[session] = _Abandoned(time.monotonic() + _LOCK_SECONDS)
            if self._follower is None:
                self._follower = threading.Thread(
                    target=self._follow_abandoned, name="keyengine-lookups", daemon=True
                )
                self._follower.start()

    def end_session(self, session: str) -> None:
        with self._lock:
            if session in self._abandoned:
                self._abandoned[session].ends_session = True
            else:
                self._server.end_session(session)

    def close(self) -> None:
        """Give the lookups that are under way a moment to answer."""
        if follower := self._follower:
            follower.join(_CLOSE_SECONDS)
        with self._lock:
            self._abandoned.clear()

    def _follow_abandoned(self) -> None:
        while True:
            with self._lock:
                for session in list(self._abandoned):
                    self._settle_if_answered(session)
                if not self._abandoned:
                    self._follower = None
                    return
            time.sleep(_POLL_SECONDS)

    def _settle_if_answered(self, session: str) -> None:
        lookup = self._abandoned[session]
        try:
            hit = self._server.check_lookup_result(session)
            if hit is None and time.monotonic() < lookup.deadline:
                return
            self._forget(session, hit or 0)
            if lookup.ends_session:
                self._server.end_session(session)
        except Exception:
            # The thread has other lookups to follow.
            _logger.warning("a lookup's chunks stay locked until they expire", exc_info=True)
        del self._abandoned[session]

    def _forget(self, session: str, unlock: int) -> None:
        self._unlock(session, 0, unlock)
        del self._asked[session]
        self._server.cleanup_lookup_result(session)

    def _unlock(self, session: str, start: int, end: int) -> None:
        if end > start:
            address = self._asked[session]
            self._server.model_name = address.model
            self._server.free_lookup_locks(address.tokens, start, end, session, address.salt)
