import sys
import time

import click

from keyengine._util.seen import SeenKeys
from keyengine.cli import options
from keyengine.cli.output import FAILED, percent, print_json, print_table, warn
from keyengine.engine import KeyEngine
from keyengine.errors import LogError, RequestError
from keyengine.logs.sources import Logs


@click.command()
@options.log_input
@options.engine_options(options.ANY_MODEL)
@options.json_option
def replay(logs: Logs, engine: KeyEngine, as_json: bool) -> None:
    """Count the hits that LOG would get from an unbounded cache.

    LOG is a request log or a public trace (default: standard input).
    """
    names = ("requests", "refused", "tokens", "chunks", "distinct", "hits", "hit_tokens")
    counts = dict.fromkeys(names, 0)
    seconds = 0.0
    with SeenKeys() as seen:
        for entry in options.read_once(logs):
            if entry.gap is not None:
                warn(f"{entry.where}: {entry.error}")
                continue
            counts["requests"] += 1
            try:
                request = entry.request
                started = time.perf_counter()
                keys = engine.keys(request)
                seconds += time.perf_counter() - started
            except (RequestError, LogError) as error:
                counts["refused"] += 1
                warn(f"{entry.where}: {error}")
                continue
            digests = [key.digest for key in keys]
            known = seen.get(digests)
            hit_spans = [span for span, d in zip(keys.spans, digests, strict=True) if d in known]
            new = {digest: b"" for digest in digests if digest not in known}
            seen.put(new)
            counts["tokens"] += len(request.tokens)
            counts["chunks"] += len(keys)
            counts["distinct"] += len(new)
            counts["hits"] += len(hit_spans)
            counts["hit_tokens"] += sum(end - start for start, end in hit_spans)
    if as_json:
        print_json(counts | {"hashing_seconds": round(seconds, 6)})
    else:
        words = {"distinct": "distinct keys", "hit_tokens": "tokens that hit"}
        rows: list[tuple[str, object]] = [(words.get(n, n), count) for n, count in counts.items()]
        rows.append(("hit rate, by chunk", percent(counts["hits"], counts["chunks"])))
        rows.append(("time spent hashing", f"{seconds:.2f} s"))
        print_table(["replay", ">"], rows)
    if counts["refused"]:
        sys.exit(FAILED)
