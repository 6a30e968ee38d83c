from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from keyengine import stores
from keyengine.cli import options
from keyengine.cli.answers import answer_each, label
from keyengine.cli.output import percent
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.logs import LogEntry
from keyengine.logs.sources import Logs
from keyengine.request import Request

_SERVER_SCHEMES = ("ipc://", "tcp://")


@click.command()
@options.log_input
@options.engine_options()
@click.option(
    "--store",
    "store_url",
    required=True,
    metavar="URL",
    help="A directory, redis://HOST:PORT, s3://BUCKET, or a server's ipc:// or tcp:// endpoint.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 3600),
    default=10.0,
    show_default=True,
    help="Seconds to wait for each reply of a server, Redis or S3.",
)
@click.option("--key", metavar="FILE", help="This client's CURVE secret key.")
@click.option("--server-key", metavar="FILE", help="The server's CURVE public key.")
@click.option("--insecure", is_flag=True, help="Call a server beyond loopback without CURVE.")
@options.json_option
def lookup(
    logs: Logs,
    engine: KeyEngine,
    store_url: str,
    timeout: float,
    as_json: bool,
    **security: Any,
) -> None:
    """Print the longest cached prefix of each request in LOG, under the configured phase."""
    if store_url.startswith(_SERVER_SCHEMES):
        source = _server(engine, store_url, timeout, security)
    elif any(security.values()):
        raise click.UsageError("--key, --server-key and --insecure are for a server's endpoint")
    else:
        source = _store(engine, store_url, timeout)
    with source as find:
        if not as_json:
            print(f"{'tokens':>9} {'cached':>9} {'share':>7}  request")
        answer_each(
            options.read_once(logs, prints_rows=True),
            lambda request: {"hit_tokens": find(request).tokens},
            None if as_json else _print_row,
        )


@contextmanager
def _store(
    engine: KeyEngine, url: str, timeout: float
) -> Iterator[Callable[[Request], stores.Hit]]:
    with options.store_at(url, timeout=timeout) as store:
        yield lambda request: stores.lookup(engine, store, engine.plan(request).reads)


@contextmanager
def _server(
    engine: KeyEngine, endpoint: str, timeout: float, security: dict[str, Any]
) -> Iterator[Callable[[Request], stores.Hit]]:
    from keyengine import wire  # only here, so that a lookup in a store does not wait for ZMQ

    with wire.Client(engine, endpoint, timeout=timeout, **security) as client:
        try:
            client.hello()
        except wire.UnavailableError as error:
            # As with a store, one that cannot even be reached counts as a wrong call.
            raise ConfigError(str(error)) from error
        yield client.lookup


def _print_row(entry: LogEntry, fields: dict[str, Any]) -> None:
    tokens = len(entry.request.tokens)
    cached = fields["hit_tokens"]
    print(f"{tokens:>9,} {cached:>9,} {percent(cached, tokens):>7}  {label(entry)}")
