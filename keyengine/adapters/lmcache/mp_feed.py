"""Follows an MP server's own record of what enters and leaves its memory, for one model name."""

import logging
import secrets
import threading
from collections.abc import Callable, Hashable
from typing import Any

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.tier import MEMORY, Changes, Placed

_logger = logging.getLogger("keyengine")
_RECORDS_IN_A_BATCH = 1024
_RETRY_SECONDS = 1.0
_PING_SECONDS = 10.0  # the server drops a subscriber that is silent for 30 s or more
_PATIENCE_SECONDS = 5.0


class Feed:
    """`name_of` gives the chunk of a record that tells of a store."""

    def __init__(
        self, client: Any, model: str, name_of: Callable[[Any], Hashable], changes: Changes
    ) -> None:
        self.is_silent = False  # the server keeps no record, or this can no longer read it
        self._client = client
        self._model = model
        self._name_of = name_of
        self._changes = changes
        self._held: dict[bytes, Placed] = {}  # by the server's hash
        self._instance = secrets.randbits(63)
        self._stream: Any = None
        self._has_answered = threading.Event()
        self._is_closed = threading.Event()
        is_healthy = threading.Event()
        is_healthy.set()  # or the first answer is logged as a recovery
        self._heartbeat = stock.HeartbeatThread(client, is_healthy, _PING_SECONDS, self._instance)
        self._thread = threading.Thread(target=self._follow, name="keyengine-events", daemon=True)
        self._thread.start()

    def wait_for_answer(self) -> None:
        self._has_answered.wait(_PATIENCE_SECONDS)

    def close(self) -> None:
        """Returns at once. The thread then takes back all that it reported."""
        self._is_closed.set()
        if (stream := self._stream) is not None:
            stream.close()

    def join(self) -> None:
        self._thread.join(_PATIENCE_SECONDS)

    def _follow(self) -> None:
        self._heartbeat.start()
        while not (self.is_silent or self._is_closed.is_set()):
            try:
                self._read_stream()
            except ConnectionError:
                pass  # the next subscription replays what the server still knows
            except Exception:
                _logger.warning("the MP server's KV events cannot be read", exc_info=True)
                self.is_silent = True
            self._has_answered.set()
            self._take_back()
            self._is_closed.wait(_RETRY_SECONDS)
        self._heartbeat.stop()

    def _read_stream(self) -> None:
        stream = self._client.subscribe_kv_events(
            self._instance, self._model, 0, _RECORDS_IN_A_BATCH
        )
        self._stream = stream
        incarnation = None
        try:
            for batch in () if self._is_closed.is_set() else stream:
                self.is_silent = not batch.enabled
                self._has_answered.set()
                if batch.lost or batch.incarnation != incarnation:
                    self._take_back()
                incarnation = batch.incarnation
                for record in batch.events:
                    self._note(record)
        finally:
            stream.close()

    def _note(self, record: Any) -> None:
        if record.medium != MEMORY:
            return
        for server_hash in record.block_hashes:
            if record.kind == "removed" and server_hash in self._held:
                self._changes.add(self._held.pop(server_hash), -1)
            elif record.kind == "stored" and server_hash not in self._held:
                self._held[server_hash] = Placed(MEMORY, self._name_of(record))
                self._changes.add(self._held[server_hash], 1)

    def _take_back(self) -> None:
        for placed in self._held.values():
            self._changes.add(placed, -1)
        self._held.clear()
