"""Empties the memory of LMCache's MP server, which goes on serving what has left its store."""

import os
import re
import time
from pathlib import Path
from typing import Any

import msgspec
import urllib3

from keyengine.errors import ConfigError, StoreError

_ADDRESS = re.compile(r"(?:(https?)://)?([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/?")
_KEY_VARIABLE = "LMCACHE_HTTP_API_KEY"
_REPLY_SECONDS = 30.0
_WAIT_FOR_USERS_SECONDS = 5.0


class _Memory(msgspec.Struct):
    total_object_count: int


class _Storage(msgspec.Struct):
    l1_managers: dict[str, _Memory] = {}
    l1_manager: _Memory | None = None  # all that a server with one kind of memory may give


class _Status(msgspec.Struct):
    storage_manager: _Storage


class MPServerMemory:
    """`address` is that of the server's HTTP port."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if match is None or not (match[1] or match[3]):
            raise ConfigError(
                "an MP server's address is http://HOST:PORT, with its --http-port; an API key "
                f"goes in {_KEY_VARIABLE}"
            )
        self.url = f"{match[1] or 'http'}://{match[2]}{match[3] or ''}"
        self._headers = _authorization()

    def clear(self) -> None:
        """Drops every tenant's entries, since the server cannot list what its memory holds.

        It keeps those that a request is using. To force them out would corrupt that request.
        """
        deadline = time.monotonic() + _WAIT_FOR_USERS_SECONDS
        while True:
            self._call("POST", "/cache/clear")
            held = self._count()
            if not held:
                return
            if time.monotonic() > deadline:
                raise self._error(f"it still holds {held:,} entries that requests are using")
            time.sleep(0.25)

    def _count(self) -> int:
        try:
            storage = msgspec.json.decode(
                self._call("GET", "/status"), type=_Status
            ).storage_manager
        except msgspec.DecodeError:
            storage = _Storage()
        memories = list(storage.l1_managers.values()) or list(filter(None, [storage.l1_manager]))
        if not memories:
            raise self._error("its /status does not say what it holds")
        return sum(memory.total_object_count for memory in memories)

    def _call(self, method: str, path: str) -> Any:
        try:
            with urllib3.PoolManager(retries=False, timeout=_REPLY_SECONDS) as pool:
                reply = pool.request(method, self.url + path, headers=self._headers)
        except urllib3.exceptions.HTTPError as error:
            raise self._error(
                f"it gives no HTTP reply ({type(error).__name__}); is that its --http-port?"
            ) from None
        if reply.status != 200:
            hint = f"; set {_KEY_VARIABLE}" if reply.status in (401, 403) else ""
            raise self._error(f"{path} gave {reply.status}{hint}")
        return reply.data

    def _error(self, cause: str) -> StoreError:
        return StoreError(f"cannot empty the memory of the MP server {self.url}: {cause}")


def _authorization() -> dict[str, str]:
    """From the variables that the server itself reads."""
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not key and (file := os.environ.get(f"{_KEY_VARIABLE}_FILE")):
        key = Path(file).read_text(errors="replace").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{_KEY_VARIABLE} must be one line of ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}
