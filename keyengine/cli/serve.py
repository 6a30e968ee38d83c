import logging
import re
import resource
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any

import click

from keyengine.adapters.common.published import ConfigFollower, current_publication, is_published
from keyengine.cli import options
from keyengine.cli.output import warn
from keyengine.engine import KeyEngine
from keyengine.wire.endpoints import check_endpoint
from keyengine.wire.handler import served_weights
from keyengine.wire.messages import DEFAULT_MESSAGE_LIMIT
from keyengine.wire.service import REMOTE_STORE_THREADS, LookupServer


def _metrics_address(_: object, __: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?:\[?([A-Za-z0-9.:-]+?)\]?:)?([0-9]{1,5})", text)
    if match is None or not 0 < int(match[2]) <= 65_535:
        raise click.BadParameter("give PORT or HOST:PORT")
    return match[1] or "127.0.0.1", int(match[2])


@click.command()
@options.config_option
@options.flag_options
@options.store_option
@click.option(
    "--bind",
    metavar="ENDPOINT",
    help="ipc://PATH or tcp://HOST:PORT.  [default: a socket in this user's runtime folder]",
)
@click.option("--key", metavar="FILE", help="The server's CURVE secret key.")
@click.option(
    "--allow-client",
    multiple=True,
    metavar="PATH",
    help="A client's public key, or a folder of them. Once for each.",
)
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without CURVE.")
@click.option(
    "--metrics",
    metavar="[HOST:]PORT",
    callback=_metrics_address,
    help="Serve Prometheus metrics, on loopback unless HOST is given.",
)
@click.option(
    "--max-message-mib",
    type=click.IntRange(1, 1024),
    default=DEFAULT_MESSAGE_LIMIT >> 20,
    show_default=True,
    help="The largest call. A token takes 4 bytes.",
)
@click.option(
    "--threads",
    type=click.IntRange(0, 256),
    help=f"Threads that wait for the store.  [default: {REMOTE_STORE_THREADS}; 0 for a directory]",
)
@click.option(
    "--store-timeout",
    type=click.FloatRange(0.001, 3600),
    default=1.0,
    show_default=True,
    help="Seconds to wait for each reply of Redis or S3.",
)
def serve(
    config: str | None,
    flags: dict[str, Any],
    store_url: str,
    bind: str | None,
    key: str | None,
    allow_client: tuple[str, ...],
    insecure: bool,
    metrics: tuple[str, int] | None,
    max_message_mib: int,
    threads: int | None,
    store_timeout: float,
) -> None:
    """Answer lookups over ZMQ, until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="keyengine: %(message)s", stream=sys.stderr)
    followed = None
    if config is not None and is_published(config):
        followed = ConfigFollower(config, overrides=flags)
        engine = current_publication(followed).engine
    else:
        engine = KeyEngine(options.settings_from(config, flags))
    if bind is not None:  # before the store, which may be slow to fail
        check_endpoint(bind, has_curve=key is not None, insecure=insecure)
    _allow_many_connections()
    with ExitStack() as stack:
        store = stack.enter_context(options.store_at(store_url, timeout=store_timeout))
        # Held back until the handlers are set, so that no stop leaves the socket's file behind.
        stop_signals = {signal.SIGTERM, signal.SIGINT}
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
        server = LookupServer(
            followed or engine,
            store,
            bind,
            key=key,
            allow_clients=allow_client,
            insecure=insecure,
            metrics=metrics,
            max_message_bytes=max_message_mib << 20,
            threads=threads,
        )
        stack.enter_context(server)
        server.stop_on(stop_signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals)
        warn(
            f"serving {served_weights(engine)} in phase {engine.config.phase} from "
            f"{store.url} on {server.endpoint}"
        )
        server.run()
    warn("stopped")


def _allow_many_connections() -> None:
    # ZMQ aborts the process if it runs out of descriptors while accepting on an ipc socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
