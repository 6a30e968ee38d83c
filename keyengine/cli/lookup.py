from typing import IO, Any

import click

from keyengine import stores
from keyengine.cli import options
from keyengine.cli.answers import answer_each, label
from keyengine.cli.output import percent
from keyengine.engine import KeyEngine
from keyengine.logs import LogEntry
from keyengine.request import Request


@click.command()
@options.log_argument
@options.engine_options()
@options.store_option
@options.ignore_option
@options.json_option
def lookup(
    log: IO[bytes], engine: KeyEngine, store_url: str, ignore_fields: tuple[str, ...], as_json: bool
) -> None:
    """Print the longest cached prefix of each request in LOG, under the configured phase."""
    with options.store_at(store_url) as store:

        def answer(request: Request) -> dict[str, Any]:
            return {"hit_tokens": stores.lookup(engine, store, engine.plan(request).reads).tokens}

        if not as_json:
            print(f"{'tokens':>9} {'cached':>9} {'share':>7}  request")
        entries = options.entries_of(log, ignore_fields, prints_rows=True)
        answer_each(entries, answer, None if as_json else _print_row)


def _print_row(entry: LogEntry, fields: dict[str, Any]) -> None:
    tokens, cached = len(entry.request.tokens), fields["hit_tokens"]
    print(f"{tokens:>9,} {cached:>9,} {percent(cached, tokens):>7}  {label(entry)}")
