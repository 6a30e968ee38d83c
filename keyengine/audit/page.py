"""An audit as one HTML page that needs nothing else. Whatever came from the log is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from keyengine.audit.report import CAUSES, Audit, example_rows, named_results
from keyengine.errors import printable

_STYLE = """
:root { color-scheme: light dark; --right: #2f7ec7; --wrong: #d9480f; --line: #8884; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2rem 0 .25rem; font-size: 1.2rem; }
p { margin: .25rem 0 .75rem; }
.verdict { padding: .75rem 1rem; border-left: 6px solid var(--right); background: #8882; }
.verdict.bad { border-color: var(--wrong); }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .35rem .75rem .35rem 0; border-bottom: 1px solid var(--line); }
td { overflow-wrap: anywhere; unicode-bidi: isolate; }
.chart th { font-weight: normal; width: 34%; }
.chart td:last-child { width: 28%; text-align: right; font-variant-numeric: tabular-nums; }
.bar { display: flex; height: 1.1rem; background: #8882; }
.right { background: var(--right); } .wrong { background: var(--wrong); min-width: 3px; }
.key { display: inline-block; width: .8em; height: .8em; }
"""


def to_html(result: Audit) -> str:
    """The audit as one HTML page that needs no other file."""
    day = result.day_one
    total = result.chunks
    schemas = [
        (
            f"Schema {each.schema}: {name}",
            each.hits - each.wrong_hits,
            each.wrong_hits,
            f"{_share(each.hits, total)} hit, {each.wrong_hits:,} wrong",
        )
        for name, each in named_results(result)
    ]
    parts = [
        "<h1>KV cache audit</h1>",
        f'<p class="verdict{"" if result.is_clean else " bad"}">{result.verdict()}</p>',
        *(f'<p class="verdict bad">{escape(printable(each))}</p>' for each in result.warnings),
        "<h2>Hits by schema</h2>",
        f"<p>{result.requests:,} requests with {total:,} chunks, replayed into an unbounded cache. "
        '<span class="key right"></span> right hits <span class="key wrong"></span> wrong hits</p>',
        _chart(schemas, total),
    ]
    causes = [
        (f"Schema {each.schema} ({name}): {CAUSES[cause]}", 0, count, f"{count:,} chunks")
        for name, each in named_results(result)
        for cause, count in sorted(each.causes.items(), key=lambda item: -item[1])
    ]
    if causes:
        parts += ["<h2>Wrong hits by cause</h2>", _chart(causes, max(row[2] for row in causes))]
    ways = [(name, hits, 0, _share(hits, day.chunks)) for name, hits in day.ways()]
    parts += [
        "<h2>Hit rate on day one</h2>",
        f"<p>The first {day.switch_after:,} requests fill the legacy store. The rest, "
        f"{day.chunks:,} chunks, come after the switch to schema 2.</p>",
        _chart(ways, day.chunks),
    ]
    if causes:
        headings = ("Schema", "Cause", "Chunk", "This request", "was served the KV of")
        parts += ["<h2>Example pairs</h2>", _table(headings, example_rows(result))]
    if result.errors:
        missing = [("missing from the log", result.dropped)] if result.dropped else []
        parts += [
            "<h2>Requests that could not be checked</h2>",
            _table(("Reason", "Requests"), [*result.refused.items(), *missing]),
            _table(("The first of them",), zip(result.errors)),
        ]
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>KV cache audit</title>\n<style>{_STYLE}</style>\n{body}\n</html>\n"
    )


def _share(part: int, whole: int) -> str:
    return f"{part / (whole or 1):.1%}"


def _chart(rows: Iterable[tuple[str, int, int, str]], whole: int) -> str:
    lines = []
    for label, right, wrong, figure in rows:
        bar = "".join(
            f'<span class="{kind}" style="width: {_share(count, whole)}"></span>'
            for kind, count in (("right", right), ("wrong", wrong))
            if count
        )
        lines.append(
            f'<tr><th>{label}</th><td><div class="bar">{bar}</div></td><td>{figure}</td></tr>'
        )
    return f'<table class="chart">{"".join(lines)}</table>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    cells = ("".join(f"<td>{escape(printable(cell))}</td>" for cell in row) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
