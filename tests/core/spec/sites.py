"""The places in the library's key path that can refuse, and those that a refusal went through."""

import ast
import re
import traceback
from pathlib import Path
from typing import NamedTuple

import keyengine

PACKAGE = Path(keyengine.__file__).parent
KEY_PATH = [
    *("config.py", "engine.py", "keyer.py", "key.py", "tracker.py", "_util/dtypes.py"),
    *("request/*.py", "producers/*.py", "schema/*.py", "targets/*.py"),
    *("logs/requests.py", "logs/fields.py", "logs/entry.py", "adapters/common/lora_files.py"),
]
# Only a writer of logs runs this.
NOT_KEYING = {"encode_record"}
CHECK = re.compile(r"_?(check|refuse)(_|$)")


class Site(NamedTuple):
    """A `raise`, a call of a check, or a (condition, message) row of a table of refusals."""

    file: Path
    lines: range
    words: str | None = None  # what a row's message says

    def __repr__(self):
        return f"{self.file.relative_to(PACKAGE)}:{self.lines.start}"


class Trail(NamedTuple):
    lines: frozenset[tuple[Path, int]]
    message: str

    @classmethod
    def of(cls, error):
        message = str(error)
        lines = set()
        while error is not None:
            for frame, line in traceback.walk_tb(error.__traceback__):
                lines.add((Path(frame.f_code.co_filename), line))
            error = error.__cause__ or error.__context__
        return cls(frozenset(lines), message)

    def passes(self, site):
        if site.words is not None:
            return site.words in self.message
        return any((site.file, line) in self.lines for line in site.lines)


def sites_in(file):
    return list(_sites(file, ast.parse(file.read_bytes())))


def key_path_sites():
    files = [file for pattern in KEY_PATH for file in sorted(PACKAGE.glob(pattern))]
    assert all(any(PACKAGE.glob(pattern)) for pattern in KEY_PATH), "a listed file has moved"
    return [site for file in files for site in sites_in(file)]


def _sites(file, node):
    match node:
        case ast.FunctionDef(name=name) if name in NOT_KEYING:
            return
        case ast.Raise(exc=ast.Call(func=ast.Name(id="AttributeError"))):
            return  # that is how `__getattr__` answers
        case ast.Raise(exc=ast.expr()):
            yield Site(file, _lines(node))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if CHECK.match(name):
            yield Site(file, _lines(node))
        case ast.Tuple(elts=[ast.BoolOp() | ast.Compare() | ast.Call() | ast.UnaryOp(), message]):
            if (words := _longest_text(message)).count(" ") > 3:
                yield Site(file, _lines(node), words)
    for child in ast.iter_child_nodes(node):
        yield from _sites(file, child)


def _lines(node):
    return range(node.lineno, node.end_lineno + 1)


def _longest_text(node):
    values = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return max((value for value in values if isinstance(value, str)), key=len, default="")
