"""Inside a serving engine a refusal never stops the engine: that request goes uncached."""

import logging
import threading
from collections import Counter

from keyengine._util.repeats import is_worth_logging
from keyengine.errors import KeyEngineError, printable

_logger = logging.getLogger("keyengine")


class Bypasses:
    """Counts the requests that bypassed the cache, by reason."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def record(self, error: KeyEngineError, request_id: str | None = None) -> None:
        with self._lock:
            self.total += 1
            self._counts[error.reason] += 1
            count = self._counts[error.reason]
        if is_worth_logging(count):
            which = "a request" if request_id is None else f"request {printable(request_id)}"
            _logger.warning(
                "%s bypasses the cache (%s, %d so far): %s", which, error.reason, count, error
            )

    @property
    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
