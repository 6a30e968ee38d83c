"""The MP connector on a worker.

The server serves only the model names that a worker registered, so a worker runs one of LMCache's
clients, a lane, for each name in use: two in phase `dual`, and a new one after a weight update.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from keyengine.adapters.lmcache.admission import request_of_session
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.mp_clients import check_null_block, operation_of
from keyengine.adapters.lmcache.mp_lookups import wire_address
from keyengine.adapters.lmcache.mp_servers import ModelNames, Servers
from keyengine.adapters.lmcache.mp_views import Views
from keyengine.adapters.lmcache.transfers import Transfer
from keyengine.errors import ConfigError


@dataclass
class Orders(KVConnectorMetadata):
    """What the scheduler's side asks of every rank in a step."""

    loads: list[Transfer]
    stores: list[Transfer]
    tickets: list[int | None]  # for each store, if its blocks are pinned
    failed_loads: list[str]
    models: list[str]
    objects: tuple[tuple[int, ...], ...]  # the grouping that those names stand for
    closed: list[str]  # sessions that will store nothing more
    held: dict[str, set[str]]  # requests whose blocks wait for the stores of these sessions
    has_preempted: bool


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    tickets: Counter[int]  # how many ranks are done with each pinned store

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.tickets + other.tickets)


class Finished(NamedTuple):
    sent: set[str]  # requests, like the next two
    loaded: set[str]
    failed: set[str]
    failed_blocks: set[int]


class _PinnedStore(NamedTuple):
    ticket: int
    lane: Any
    future: Any  # None if this rank has nothing to copy

    @property
    def is_over(self) -> bool:
        return self.future is None or not self.lane.is_healthy or bool(self.future.query())


class MPWorker:
    def __init__(
        self, servers: Servers, client: Any, names: ModelNames, grouping: Grouping
    ) -> None:
        """`client` is connected already, and becomes the first lane."""
        self._servers = servers
        self._unused_client = client
        self._names = names
        self._grouping = grouping
        self._lanes: dict[str, Any] = {}
        self._models: list[str] = []
        self._filling: dict[str, set[int]] = {}  # the blocks that each load writes, by session
        self._failed_loads: set[str] = set()
        self._writers: dict[str, str] = {}  # the model under which each open session has stored
        self._closing: dict[str, set[str]] = {}  # by model
        self._held: dict[str, set[str]] = {}
        self._pinned: list[_PinnedStore] = []

    def register(self, views: Views, models: list[str]) -> None:
        self._views = views
        self._models = models
        for model in models:
            self.lane(model)

    def lane(self, model: str) -> Any:
        if model not in self._lanes:
            lane = self._unused_client or self._servers.transfer_client()
            self._unused_client = None
            self._lanes[model] = lane
            lane.model_name = self._names.of(model)
            lane.register_kv_caches(*self._views)
            if self._grouping.objects:
                check_null_block(lane)
        return self._lanes[model]

    def flush_stores(self, has_preempted: bool) -> None:
        for lane in self._lanes.values():
            lane.handle_preemptions(has_preempted)

    def take(self, orders: Orders) -> None:
        if orders.objects != self._grouping.objects:
            raise ConfigError(
                "the scheduler and this worker resolve LMCache's transfer mode differently; set "
                "lmcache.mp.mp_transfer_mode",
                reason="kv_groups",
            )
        self._models = orders.models
        for model in self._models:
            # LMCache starts it at a first transfer. A lane that only answers lookups has none,
            # and without it the server would forget the name, by timeout or at a restart.
            self.lane(model)._ensure_heartbeat_started()
        self._failed_loads.update(orders.failed_loads)
        for request_id, sessions in orders.held.items():
            self._held[request_id] = sessions & self._writers.keys()
        for session in orders.closed:
            if session in self._writers:
                self._closing.setdefault(self._writers[session], set()).add(session)

    def load(self, orders: Orders) -> None:
        for load in orders.loads:
            model, arguments = self._prepare(load)
            self._filling[load.session] = set(
                self._grouping.held_blocks(load.group_blocks, load.start)
            )
            self.lane(model).submit_retrieve_request(*arguments)

    def store(self, orders: Orders) -> None:
        for store, ticket in zip(orders.stores, orders.tickets, strict=True):
            model, arguments = self._prepare(store)
            lane = self.lane(model)
            lane.submit_store_request(*arguments)
            self._writers[store.session] = model
            if ticket is not None:
                future = lane.store_futures.get(store.session)
                self._pinned.append(_PinnedStore(ticket, lane, future))

    def finished(self) -> Finished:
        done = Finished(set(), set(self._failed_loads), self._failed_loads, set())
        self._failed_loads = set()
        for model, lane in list(self._lanes.items()):
            self._poll(model, lane, done)
            is_idle = not lane.retrieve_futures and model not in self._writers.values()
            if model not in self._models and is_idle:
                self._lanes.pop(model).shutdown()
        for request_id, sessions in list(self._held.items()):
            if not sessions & self._writers.keys():
                del self._held[request_id]
                done.sent.add(request_id)
        return done

    def receipts(self) -> Receipts | None:
        over = Counter(store.ticket for store in self._pinned if store.is_over)
        self._pinned = [store for store in self._pinned if store.ticket not in over]
        return Receipts(over) if over else None

    def close(self) -> None:
        for client in filter(None, (self._unused_client, *self._lanes.values())):
            client.shutdown()
        self._unused_client = None
        self._lanes = {}

    def _poll(self, model: str, lane: Any, done: Finished) -> None:
        stored, retrieved = lane.get_finished(self._closing.pop(model, set()))
        blamed = lane.get_block_ids_with_load_errors()
        for session in retrieved or ():
            request_id = request_of_session(session)
            done.loaded.add(request_id)
            # LMCache also blames the blocks that the first chunk shares with other requests.
            if unfilled := blamed & self._filling.pop(session):
                done.failed.add(request_id)
                done.failed_blocks.update(unfilled)
        for session in stored or ():
            self._writers.pop(session, None)

    def _prepare(self, transfer: Transfer) -> tuple[str, tuple[Any, ...]]:
        chunk_size = self._grouping.chunk_size
        address = wire_address(transfer.keys, chunk_size)
        inside = transfer.start % chunk_size
        start = transfer.start - inside
        tables = zip(self._grouping.groups, transfer.group_blocks, strict=True)
        blocks = [table[start // group.block_size :] for group, table in tables]
        operation = operation_of(address.tokens, blocks, start, transfer.end, inside)
        event = self.lane(address.model).create_recorded_event()
        return address.model, (transfer.session, operation, event, address.salt, transfer.options)
