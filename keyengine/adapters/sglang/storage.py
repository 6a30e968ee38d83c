"""Renames pages on their way to and from any HiCache storage backend.

SGLang's tree and its storage threads know a page only by SGLang's own hash. The scheduler thread
notes the key behind each hash while it has the request at hand. A page without a note is neither
read nor written.
"""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keyengine.key import CacheEngineKey

# Nothing is ever written under such a name, so a backend answers for it as for any other miss.
_UNNAMED = "unnamed."


class PageNames:
    """The keys of the pages that were seen last. Threads share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[str, CacheEngineKey] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, pages: Iterable[tuple[str, CacheEngineKey]]) -> None:
        with self._lock:
            for page, key in pages:
                self._keys[page] = key
                self._keys.move_to_end(page)
            while len(self._keys) > self._capacity:
                self._keys.popitem(last=False)

    def names(self, pages: Sequence[str]) -> list[str]:
        with self._lock:
            return [str(self._keys.get(page) or _UNNAMED + page) for page in pages]

    def __contains__(self, page: str) -> bool:
        with self._lock:
            return page in self._keys

    def clear(self) -> None:
        with self._lock:
            self._keys.clear()


class KeyedStorage:
    """Stands in for a `HiCacheStorage`, in each call by which the cache controller names a page."""

    def __init__(
        self, backend: Any, pages: PageNames, spell: Callable[[list[str]], list[str]] = list
    ) -> None:
        """`spell` turns the texts of keys into names that the backend takes."""
        self._backend = backend
        self._texts = pages.names
        self._spell = spell

    def __getattr__(self, name: str) -> Any:
        # A call that a later SGLang adds must not reach the backend with SGLang's own hashes.
        if name.startswith("batch_") or name in ("get", "set", "exists"):
            raise AttributeError(f"keyengine does not rename the pages of {name}()")
        return getattr(self._backend, name)

    def consumes_kv_hints(self) -> bool:
        return False  # hints speak of pages by SGLang's hashes

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> Any:
        return self._backend.batch_exists(self._names(keys), self._info(extra_info))

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        transfers = pool_transfers and _renamed(pool_transfers, self._names)
        return self._backend.batch_exists_v2(self._names(keys), transfers, self._info(extra_info))

    def batch_get(self, keys: Sequence[str], target_locations: Any) -> Any:
        return self._backend.batch_get(self._names(keys), target_locations)

    def batch_get_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> Any:
        return self._backend.batch_get_v1(self._names(keys), host_indices, self._info(extra_info))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> Any:
        info = self._info(extra_info)
        return self._backend.batch_get_v2(_renamed(transfers, self._names), extra_info=info)

    def batch_set(self, keys: Sequence[str], values: Any) -> Any:
        texts = self._texts(keys)
        return _all_named(texts) and self._backend.batch_set(self._spell(texts), values)

    def batch_set_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> Any:
        texts = self._texts(keys)
        if not _all_named(texts):
            return [False] * len(texts)
        return self._backend.batch_set_v1(self._spell(texts), host_indices, self._info(extra_info))

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> Any:
        keyed = _renamed(transfers, self._texts)
        if not all(_all_named(transfer.keys or ()) for transfer in keyed):
            return {transfer.name: [False] * len(transfer.keys or ()) for transfer in keyed}
        spelled = _renamed(keyed, self._spell)
        return self._backend.batch_set_v2(spelled, extra_info=self._info(extra_info))

    def _names(self, pages: Sequence[str]) -> list[str]:
        return self._spell(self._texts(pages))

    def _info(self, info: Any) -> Any:
        if info is None or not info.prefix_keys:
            return info
        return dataclasses.replace(info, prefix_keys=self._names(info.prefix_keys))


def _renamed(transfers: Iterable[Any], rename: Callable[[list[str]], list[str]]) -> list[Any]:
    return [
        dataclasses.replace(transfer, keys=transfer.keys and rename(transfer.keys))
        for transfer in transfers
    ]


def _all_named(names: Iterable[str]) -> bool:
    return not any(name.startswith(_UNNAMED) for name in names)
