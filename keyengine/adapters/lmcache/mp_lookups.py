"""The MP connector's lookups. Each locks chunks on the server, and none may be left so."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from keyengine.adapters.lmcache.mp_clients import WireTokens, wire_tokens
from keyengine.adapters.lmcache.mp_quotas import QuotaNotice
from keyengine.adapters.lmcache.mp_servers import ModelNames
from keyengine.key import KeyChain
from keyengine.targets.lmcache_mp import address_of

_logger = logging.getLogger("keyengine")
_POLL_SECONDS = 0.01
_LOCK_SECONDS = 300  # by then the server has dropped the locks by itself
_CLOSE_SECONDS = 5


class WireAddress(NamedTuple):
    model: str
    salt: str
    tokens: WireTokens


def wire_address(keys: KeyChain, chunk_size: int) -> WireAddress:
    model, salt, packed = address_of(keys, chunk_size)
    return WireAddress(model, salt, wire_tokens(packed))


@dataclass
class _Abandoned:
    deadline: float
    ends_session: bool = False


class MPLookups:
    """The server unlocks only a lookup that has answered, and ending its session unlocks nothing.

    So a thread follows each lookup that is given up early: an idle engine takes no more steps.
    """

    def __init__(self, server: Any, names: ModelNames) -> None:
        self._server = server
        self._names = names
        self._asked: dict[str, WireAddress] = {}
        self._abandoned: dict[str, _Abandoned] = {}
        self._follower: threading.Thread | None = None
        self._lock = threading.Lock()  # LMCache's client holds one model name at a time

    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        server = self._server
        with self._lock:
            if session not in self._asked:
                model, salt, tokens = wire_address(keys, server.lmcache_tokens_per_chunk)
                address = WireAddress(self._names.of(model), salt, tokens)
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


class LookupsOnAll:
    """A hit is what every server has. Each has names of its own, and so a client of its own.

    A hit cannot be cut where a window or a state was found only for its end.
    """

    def __init__(self, servers: list[MPLookups], *, hits_can_be_cut: bool) -> None:
        self._servers = servers
        self._hits_can_be_cut = hits_can_be_cut
        self._quotas = QuotaNotice()

    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        self._quotas.see(keys)
        answers = [server.poll(session, keys, options) for server in self._servers]
        if len(answers) == 1:
            return answers[0]
        hits = [hit for hit in answers if hit is not None]
        if len(hits) < len(answers):
            return None
        common = min(hits) if self._hits_can_be_cut or len(set(hits)) == 1 else 0
        for server, hit in zip(self._servers, hits, strict=True):
            server.unlock_tail(session, common, hit)
        return common

    def unlock_tail(self, session: str, start: int, end: int) -> None:
        for server in self._servers:
            server.unlock_tail(session, start, end)

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        for server in self._servers:
            server.settle(session, keys, unlock, loads)

    def end_session(self, session: str) -> None:
        for server in self._servers:
            server.end_session(session)

    def close(self) -> None:
        for server in self._servers:
            server.close()
