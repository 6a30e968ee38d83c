"""The forms in which LMCache's MP clients take tokens and transfers."""

import time
from array import array
from collections.abc import Callable
from typing import Any

import zmq

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.transfers import NULL_BLOCK
from keyengine.errors import ConfigError

WireTokens = bytes | tuple[int, ...]
_RETRIES = 100
_RETRY_SECONDS = 0.02


def connected(make_client: Callable[[], Any]) -> Any:
    """A client names an endpoint after its descriptor, and one that has just closed may hold it."""
    for _ in range(_RETRIES):
        try:
            return make_client()
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                raise
            time.sleep(_RETRY_SECONDS)
    return make_client()


def wire_tokens(packed: bytes) -> WireTokens:
    tokens = array("I", packed)
    if not stock.release().packs_tokens:
        return tuple(tokens)
    tokens.byteswap()  # the server reads them as big-endian
    return tokens.tobytes()


def operation_of(
    tokens: WireTokens, blocks: list[list[int]], start: int, end: int, skip: int = 0
) -> Any:
    """`blocks` begin at the token `start`, and a load leaves its first `skip` tokens alone."""
    return stock.LoadStoreOp(tokens, blocks, start, end, skip)


def start_heartbeats(client: Any) -> None:
    """Without them a lookup waits long for a server that is gone, and none follows its return."""
    if stock.release().lookup_client_sends_heartbeats:
        return
    thread = stock.module("lmcache.integration.vllm.vllm_multi_process_adapter").HeartbeatThread
    for url, connection in client.req_clients.items():
        heartbeat = thread(connection, client._health_events[url], client._heartbeat_interval)
        heartbeat.start()
        client._heartbeats[url] = heartbeat  # its shutdown stops these


def check_null_block(client: Any) -> None:
    """In the mode `engine_driven` the server has told the client which block stands for none."""
    context = client.transfer_ctx
    is_told = isinstance(context, stock.EngineDrivenTransferContext)
    if is_told and context._null_block_id != NULL_BLOCK:
        raise ConfigError(
            "the MP server would store vLLM's null block as KV; remove its --null-block-id",
            reason="kv_groups",
        )
