"""A worker's clients of its MP server.

The server serves only the model names that a worker registered, so a worker runs one of LMCache's
clients, a lane, for each name in use: two in phase `dual`, and a new one after a weight update.
"""

import logging
from collections.abc import Iterable
from typing import Any

from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.mp_clients import check_null_block
from keyengine.adapters.lmcache.mp_servers import ModelNames, Servers
from keyengine.adapters.lmcache.mp_views import Views

_logger = logging.getLogger("keyengine")


class Lanes:
    def __init__(
        self, servers: Servers, client: Any, names: ModelNames, grouping: Grouping
    ) -> None:
        """`client` is connected already, and becomes the first lane."""
        self.by_model: dict[str, Any] = {}
        self._servers = servers
        self._unused_client = client
        self._names = names
        self._grouping = grouping

    def register(self, views: Views, models: Iterable[str]) -> None:
        """At start-up, where a server that does not answer is an error."""
        self._views = views
        for model in models:
            self._open(model)

    def reach(self, model: str) -> Any | None:
        """None while the server is down, which must not stop a running engine."""
        if model not in self.by_model and all(lane.is_healthy for lane in self.by_model.values()):
            try:
                self._open(model)
            except (ConnectionError, TimeoutError) as error:
                _logger.warning("nothing is cached until the MP server answers: %s", error)
        return self.by_model.get(model)

    def retire(self, model: str) -> None:
        self.by_model.pop(model).shutdown()

    def close(self) -> None:
        for client in filter(None, (self._unused_client, *self.by_model.values())):
            client.shutdown()
        self._unused_client = None
        self.by_model = {}

    def _open(self, model: str) -> None:
        lane = self._unused_client or self._servers.transfer_client()
        self._unused_client = None
        try:
            lane.model_name = self._names.of(model)
            lane.register_kv_caches(*self._views)
            if self._grouping.objects:
                check_null_block(lane)
        except BaseException:
            lane.shutdown()
            raise
        self.by_model[model] = lane
