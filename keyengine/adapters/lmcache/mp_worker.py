"""The MP connector on a worker: it carries out the scheduler's orders, and reports on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from keyengine.adapters.lmcache.admission import request_of_session
from keyengine.adapters.lmcache.check_probes import Probe
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.mp_clients import operation_of
from keyengine.adapters.lmcache.mp_lanes import Lanes
from keyengine.adapters.lmcache.mp_lookups import WireAddress, wire_address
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
    probes: Sequence[Probe] = ()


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
    def __init__(self, lanes: Lanes, grouping: Grouping) -> None:
        self._lanes = lanes
        self._grouping = grouping
        self._models: list[str] = []
        self._filling: dict[str, set[int]] = {}  # the blocks that each load writes, by session
        self._failed_loads: set[str] = set()
        self._failed_blocks: set[int] = set()
        self._writers: dict[str, str] = {}  # the model under which each open session has stored
        self._closing: dict[str, set[str]] = {}  # by model
        self._held: dict[str, set[str]] = {}
        self._pinned: list[_PinnedStore] = []

    def register(self, views: Views, models: list[str]) -> None:
        self._models = models
        self._lanes.register(views, models)

    def flush_stores(self, has_preempted: bool) -> None:
        for lane in self._lanes.by_model.values():
            lane.handle_preemptions(has_preempted)

    def take(self, orders: Orders) -> None:
        if orders.objects != self._grouping.objects:
            raise ConfigError(
                "the scheduler and this worker resolve LMCache's transfer mode differently; set "
                "lmcache.mp.mp_transfer_mode",
                reason="kv_groups",
            )
        self._models = orders.models
        for lane in filter(None, map(self._lanes.reach, self._models)):
            # LMCache starts it at a first transfer. A lane that only answers lookups has none,
            # and without it the server would forget the name, by timeout or at a restart.
            lane._ensure_heartbeat_started()
        self._failed_loads.update(orders.failed_loads)
        for request_id, sessions in orders.held.items():
            self._held[request_id] = sessions & self._writers.keys()
        for session in orders.closed:
            if session in self._writers:
                self._closing.setdefault(self._writers[session], set()).add(session)

    def load(self, orders: Orders) -> None:
        for load in orders.loads:
            address = wire_address(load.keys, self._grouping.chunk_size)
            blocks = set(self._grouping.held_blocks(load.group_blocks, load.start))
            lane = self._lanes.by_model.get(address.model)
            if lane is None:
                self._failed_loads.add(load.request_id)
                self._failed_blocks |= blocks
                continue
            self._filling[load.session] = blocks
            lane.submit_retrieve_request(*self._arguments(load, address, lane))

    def store(self, orders: Orders) -> None:
        for store, ticket in zip(orders.stores, orders.tickets, strict=True):
            address = wire_address(store.keys, self._grouping.chunk_size)
            future = None
            if (lane := self._lanes.reach(address.model)) is not None:
                lane.submit_store_request(*self._arguments(store, address, lane))
                self._writers[store.session] = address.model
                future = lane.store_futures.get(store.session)
            if ticket is not None:
                self._pinned.append(_PinnedStore(ticket, lane, future))

    def finished(self) -> Finished:
        done = Finished(set(), set(self._failed_loads), self._failed_loads, self._failed_blocks)
        self._failed_loads = set()
        self._failed_blocks = set()
        lanes = self._lanes.by_model
        # Until then an old lane's heartbeat is what tells that the server is back.
        has_new_lanes = lanes.keys() >= set(self._models)
        for model, lane in list(lanes.items()):
            self._poll(model, lane, done)
            is_idle = not lane.retrieve_futures and model not in self._writers.values()
            if model not in self._models and is_idle and has_new_lanes:
                self._lanes.retire(model)
        for request_id, sessions in list(self._held.items()):
            if not sessions & self._writers.keys():
                del self._held[request_id]
                done.sent.add(request_id)
        return done

    def receipts(self) -> Receipts | None:
        over = Counter(store.ticket for store in self._pinned if store.is_over)
        self._pinned = [store for store in self._pinned if store.ticket not in over]
        return Receipts(over) if over else None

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

    def _arguments(self, transfer: Transfer, address: WireAddress, lane: Any) -> tuple[Any, ...]:
        inside = transfer.start % self._grouping.chunk_size
        start = transfer.start - inside
        tables = zip(self._grouping.groups, transfer.group_blocks, strict=True)
        blocks = [table[start // group.block_size :] for group, table in tables]
        operation = operation_of(address.tokens, blocks, start, transfer.end, inside)
        event = lane.create_recorded_event()
        return transfer.session, operation, event, address.salt, transfer.options
