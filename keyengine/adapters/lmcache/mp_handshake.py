"""Finds out, before a client starts, whether an MP server speaks this release's wire.

Neither side tells its release, and a mismatch does harm. A server drops a lookup that it cannot
read, so each would wait for `mq_timeout`. And the first request of a 0.5.7 client ends the thread
with which a 0.5.5 server answers all its engines. So only requests that every release knows are
sent: pings, and the unlocking of no chunks.
"""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import zmq

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.mp_clients import connected, wire_tokens
from keyengine.errors import ConfigError

AUTOSTART = "lmcache.mp.autostart"
_SILENCE_SECONDS = 5  # for so long a server must answer pings, and not the request before them
_POLL_SECONDS = 0.1
_GLANCE_SECONDS = 1  # for a server that a client will start if there is none


def check_server_release(url: str, options: Mapping[str, Any]) -> None:
    """`options` is `kv_connector_extra_config`."""
    timeout = float(options.get("lmcache.mp.mq_timeout") or stock.DEFAULT_MQ_TIMEOUT)
    context: Any = zmq.Context.instance()
    client = connected(lambda: stock.RequestClientFactory.create(url, context=context))
    with closing(client):
        if options.get(AUTOSTART) and not client.ping(None).wait(_GLANCE_SECONDS):
            return
        _ping(client, url, timeout)
        no_chunks = stock.IPCCacheServerKey(
            "keyengine-probe", 1, None, wire_tokens(b""), 0, 0, "keyengine-probe", num_kv_readers=1
        )
        answer = client.free_lookup_locks(no_chunks, 1)
        for _ in range(round(_SILENCE_SECONDS / _POLL_SECONDS)):
            if answer.wait(_POLL_SECONDS):
                answer.result(0)
                return
            _ping(client, url, timeout)
    raise ConfigError(
        f"the MP server at {url} answers pings, but not the requests of LMCache "
        f"{stock.release().name}; run one release of LMCache on the server and on its engines",
        reason="lmcache_version",
    )


def _ping(client: Any, url: str, timeout: float) -> None:
    try:
        client.ping(None).result(timeout)
    except TimeoutError:
        raise ConnectionError(
            f"the MP server at {url} did not answer within {timeout:g} s; start it with "
            "`lmcache server`, or correct lmcache.mp.host and lmcache.mp.port"
        ) from None
