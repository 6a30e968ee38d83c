"""The `$` objects of docs/vectors/README.md, and the records that cases are written as."""

from typing import NamedTuple

from support import BASE

LONE_SURROGATE = {"$surrogate": 0xD800}
TOKENS = [1, 2, 3, 4]


class Case(NamedTuple):
    name: str
    call: str
    input: dict
    optional: str | None = None


class Refusal(NamedTuple):
    rule: str
    name: str
    call: str
    refused: dict
    input: dict
    optional: str | None = None


def keying(settings=None, **fields):
    """The input of `keys` or `names`. By default it has one chunk."""
    beside = ("embed_rows", "plugin_keys", "shard", "all_shards")
    request = {name: value for name, value in fields.items() if name not in beside}
    return {
        "config": BASE | {"chunk_size": len(TOKENS)} | (settings or {}),
        "request": {"tokens": TOKENS} | request,
    } | {name: fields[name] for name in beside if name in fields}


def without(given, part, name):
    return given | {part: {key: value for key, value in given[part].items() if key != name}}


def item(identifier="a", offset=1, length=2, **more):
    return {"identifier": identifier, "offset": offset, "length": length} | more


def repeat(value, count):
    return {"$repeat": [value, count]}


def nest(depth):
    return {"$nest": depth}


def written(value):
    """`value` with all that a JSON parser could change as a `$` object."""
    if isinstance(value, dict):
        return {name: written(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(written, value))
    if isinstance(value, float):
        return {"$float": repr(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    return {"$int": str(value)} if isinstance(value, int) and abs(value) > 2**53 else value


def _nested(depth):
    return [] if depth == 1 else [_nested(depth - 1)]


_EXPANSIONS = {
    "$int": int,
    "$float": float,
    "$bytes": bytes.fromhex,
    "$surrogate": chr,
    "$repeat": lambda pair: pair[0] * pair[1],
    "$join": "".join,
    "$nest": _nested,
    "$map": dict,
}


def expanded(value):
    if isinstance(value, list):
        return list(map(expanded, value))
    if not isinstance(value, dict):
        return value
    inner = {name: expanded(each) for name, each in value.items()}
    if len(inner) == 1 and (name := next(iter(inner))).startswith("$"):
        return _EXPANSIONS[name](inner[name])
    return inner
