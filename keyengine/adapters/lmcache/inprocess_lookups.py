"""The in-process connector's lookups, through LMCache's own client and socket."""

from collections.abc import Iterator
from typing import Any

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.token_database import for_lookup_socket
from keyengine.key import KeyChain, end_of
from keyengine.targets.lmcache_inprocess import address_of

_NOT_ASKED = -1


class _Prompt:
    """Stands in for the tokens, of which a lookup client itself reads only the number."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        self.spans = spans

    def __len__(self) -> int:
        return end_of(self.spans)


class _ChunkNumbers:
    """Stands in for the lookup client's database. The real hashes go in `request_configs`."""

    @staticmethod
    def process_tokens(tokens: _Prompt, **_: Any) -> Iterator[tuple[int, int, int]]:
        return ((start, end, number) for number, (start, end) in enumerate(tokens.spans))


class InProcessLookups:
    def __init__(self, lmcache: Any) -> None:
        # LMCache's management API can close or replace its `lookup_client` at any time.
        self._lmcache = lmcache
        self._wrapper = stock.HitLimitLookupClient
        self._unpins: list[str] = []
        self._abandoned: list[str] = []  # a lookup can be unpinned only once it has answered

    @property
    def has_work(self) -> bool:
        return bool(self._abandoned or self._unpins)

    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        client = self._lmcache.lookup_client
        if client is None:
            return 0
        hit: int | None = client.lookup_cache(session)
        if hit == _NOT_ASKED:
            is_wrapped = isinstance(client, self._wrapper)
            (client.actual_lookup_client if is_wrapped else client).token_database = _ChunkNumbers
            chain = address_of(keys)
            hit = client.lookup(_Prompt(chain.spans), session, for_lookup_socket(chain))
        return hit

    def unlock_tail(self, session: str, start: int, end: int) -> None:
        """The load unpins all that its lookup pinned."""

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        if unlock is None:
            self._abandoned.append(session)
            return
        self._forget(session)
        if not loads:
            self._unpins.append(session)

    def take_unpins(self) -> list[str]:
        """The sessions whose pins the workers should drop in this step."""
        for session in list(self._abandoned):
            client = self._lmcache.lookup_client
            if client is None or client.lookup_cache(session) is not None:
                self._abandoned.remove(session)
                self._forget(session)
                self._unpins.append(session)
        unpins = self._unpins
        self._unpins = []
        return unpins

    def _forget(self, session: str) -> None:
        client = self._lmcache.lookup_client
        if client is not None:
            client.clear_lookup_status(session)
