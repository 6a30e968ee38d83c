"""What the tests of logs and of convert share."""

import io
import json

from click.testing import CliRunner

from keyengine import Request
from keyengine.cli.main import cli
from keyengine.logs import Outcome, read_log
from keyengine.logs.served import Served
from keyengine.logs.sources import Logs
from support import make_engine

ENGINE = make_engine(chunk_size=8, legacy={"vllm": False})
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return list(read_log(io.BytesIO(data), **options))


def read_all(*paths, edges=False):
    with Logs(map(str, paths)) as logs:
        logs.edges = edges
        return list(logs)


def convert(text, *flags, status=0):
    done = CliRunner().invoke(cli, ["convert", *map(str, flags)], text, catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    entries = read(done.stdout)
    assert not any(entry.is_unreadable for entry in entries)
    return entries, done.stderr


def served(number, request=None, engine=ENGINE):
    request = Request([number] * 20) if request is None else request
    return Served(f"r{number}", request, engine, Outcome(), bypassed=False)


def serve(log, *numbers):
    for number in numbers:
        log.write(log.begin(), served(number))


def numbers_in(entries):
    return [entry.known.tokens[0] for entry in entries if entry.known]


def gaps_in(entries):
    return [(entry.gap, entry.dropped) for entry in entries if entry.gap]
