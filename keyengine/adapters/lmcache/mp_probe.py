"""Finds out whether an MP server packs a chunk's KV groups into one object, which it does not tell.

A wrong belief gives wrong hits: a server that packs stores the null block for a missing group.
So two chunks are stored under a name that no request has, the second with the groups of one
object only. A server that packs hits both, and one that separates hits the first.
"""

import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.mp_clients import operation_of, wire_tokens
from keyengine.adapters.lmcache.mp_objects import SEPARATE_FLAG, by_window
from keyengine.adapters.lmcache.mp_servers import Servers
from keyengine.adapters.lmcache.mp_views import Views
from keyengine.adapters.lmcache.transfers import NULL_BLOCK
from keyengine.errors import ConfigError
from keyengine.request.tokens import pack

_ANY_BLOCK = 1
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.02
_PACKED = 2  # chunks that hit


def check_packing(servers: Servers, views: Views, grouping: Grouping, layout: str) -> None:
    """Raises unless this rank's server does what `grouping` says. For the mode `lmcache_driven`."""
    objects = by_window(grouping.groups, grouping.chunk_size)
    if len(objects) < 2:
        return  # both kinds of server store the same
    packs = _count_hits(servers, views, grouping, objects[0], layout) == _PACKED
    if packs and grouping.objects:
        raise ConfigError(
            "keyengine.separate_object_groups is set, but the MP server packs all KV groups into "
            f"one object; remove the option, or start the server with {SEPARATE_FLAG} and its "
            "default --null-block-id",
            reason="kv_groups",
        )
    if not packs and not grouping.objects:
        raise ConfigError(
            f"the MP server runs with {SEPARATE_FLAG}, which changes what its names hold; set "
            "keyengine.separate_object_groups to true",
            reason="kv_groups",
        )


def _count_hits(
    servers: Servers, views: Views, grouping: Grouping, kept: tuple[int, ...], layout: str
) -> int:
    size = grouping.chunk_size
    tokens = wire_tokens(pack([0] * 2 * size))
    blocks = [
        [_ANY_BLOCK] * (size // group.block_size)
        + [_ANY_BLOCK if number in kept else NULL_BLOCK] * (size // group.block_size)
        for number, group in enumerate(grouping.groups)
    ]
    # Entries of another shape must not share the name, and a restart must not add entries.
    shapes = [tuple(tensor.shape[1:]) for tensor in views.tensors.values()]
    name = hashlib.sha256(repr((layout, size, shapes)).encode()).hexdigest()[:16]
    writer = servers.transfer_client(alone=True)
    reader = servers.lookup_client(servers.own_number, alone=True)
    try:
        writer.model_name = reader.model_name = f"keyengine-probe.{name}"
        writer.register_kv_caches(*views)
        session = secrets.token_hex(8)
        operation = operation_of(tokens, blocks, 0, 2 * size)
        writer.submit_store_request(session, operation, writer.create_recorded_event())
        _wait_for(lambda: writer.get_finished({session})[0] or None)
        reader.end_session(session)
        hit: int = _wait_for(lambda: _look_up(reader, tokens) or None)
        return hit // size
    finally:
        reader.shutdown()
        writer.shutdown()


def _look_up(reader: Any, tokens: Any) -> int:
    session = secrets.token_hex(8)
    reader.maybe_submit_lookup_request(session, tokens)
    hit: int = _wait_for(lambda: reader.check_lookup_result(session))
    reader.free_lookup_locks(tokens, 0, hit, session)
    reader.cleanup_lookup_result(session)
    reader.end_session(session)
    return hit


def _wait_for(ask: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (answer := ask()) is None:
        if time.monotonic() > deadline:
            raise ConfigError(
                "the MP server did not keep two chunks that were stored to learn how it packs KV "
                "groups; see its log, and whether --l1-size-gb leaves room for them",
                reason="lmcache_start",
            )
        time.sleep(_POLL_SECONDS)
    return answer
