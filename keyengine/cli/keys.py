from typing import Any

import click

from keyengine.cli import options
from keyengine.cli.answers import answer_each, label
from keyengine.engine import KeyEngine
from keyengine.errors import printable
from keyengine.legacy.lmcache_hash import check_recomputable
from keyengine.logs import LogEntry
from keyengine.logs.sources import Logs
from keyengine.request import Request


@click.command()
@options.log_input
@options.engine_options()
@click.option(
    "--schema",
    type=click.IntRange(0, 2),
    default=2,
    show_default=True,
    help="0 and 1 print what stock LMCache would compute, safe or not.",
)
@options.json_option
def keys(logs: Logs, engine: KeyEngine, schema: int, as_json: bool) -> None:
    """Print the keys of each request in LOG (default: standard input)."""
    if schema < 2:
        check_recomputable(engine.config.legacy)  # a wrong profile is reported before any request

    def answer(request: Request) -> dict[str, Any]:
        chain = engine.keys(request) if schema == 2 else engine.legacy_keys(request, schema)
        rows = zip(chain.spans, chain.texts(), strict=True)
        return {"keys": [{"start": start, "end": end, "key": key} for (start, end), key in rows]}

    def print_rows(entry: LogEntry, fields: dict[str, Any]) -> None:
        print(label(entry))
        if not fields["keys"]:
            count = len(entry.request.tokens)
            size = engine.config.chunk_size
            print(f"  no keys: {count} tokens fill no chunk of {size}")
            return
        print(f"{'start':>9} {'end':>8}  key")
        for row in fields["keys"]:
            print(f"{row['start']:>9} {row['end']:>8}  {printable(row['key'])}")

    entries = options.read_once(logs, prints_rows=True)
    answer_each(entries, answer, None if as_json else print_rows)
