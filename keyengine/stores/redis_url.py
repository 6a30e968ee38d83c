"""Checks a Redis URL. redis-py skips what it cannot read, which can select another database.

No message quotes any part of the URL: where it is malformed, any part may be the password.
"""

import re
from typing import NamedTuple, NoReturn
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from keyengine.errors import StoreError

_DATABASE = re.compile(r"/*([0-9]{0,9})/*")
_MAY_HOLD_AN_AT = ("username", "password", "client_name")


class RedisAddress(NamedTuple):
    client_url: str  # for redis-py
    shown: str  # without credentials
    key_prefix: str
    secrets: tuple[str, ...]


def parse_redis_url(url: str) -> RedisAddress:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        _refuse("its host or its port cannot be read")
    if port == 0:
        _refuse("its port is 0")
    database = _DATABASE.fullmatch(parts.path)
    if database is None or "#" in url:
        _refuse("only a database's number may follow the host")
    options = _options_of(parts.query)
    in_query = options.get("db")
    if in_query is not None and not re.fullmatch("[0-9]{1,9}", in_query):
        _refuse("its db is no number")
    if in_query and database[1] and int(in_query) != int(database[1]):
        _refuse("it names two databases")
    key_prefix = options.pop("key_prefix", "")
    if "@" in key_prefix:
        _refuse("a key_prefix cannot hold '@'")
    host = parts.netloc.rpartition("@")[2]
    harmless = {"db": in_query, "key_prefix": key_prefix}
    query = urlencode({name: value for name, value in harmless.items() if value})
    secrets = [value for name, value in options.items() if "password" in name]
    return RedisAddress(
        client_url=f"{parts.scheme}://{parts.netloc}{parts.path}?{urlencode(options)}",
        shown=f"{parts.scheme}://{host}{parts.path}{'?' if query else ''}{query}",
        key_prefix=key_prefix,
        secrets=tuple(filter(None, [unquote(parts.password or ""), *secrets])),
    )


def _options_of(query: str) -> dict[str, str]:
    fields = list(filter(None, query.split("&")))
    options = dict(parse_qsl(query, keep_blank_values=True))
    if len(options) < len(fields):
        _refuse("it repeats an option")
    for field in fields:
        name, equals, value = field.partition("=")
        may_hold_an_at = name in _MAY_HOLD_AN_AT or name.startswith("ssl_")
        if not (equals and name.isidentifier()) or ("@" in value and not may_hold_an_at):
            _refuse("what follows its '?' is not a list of NAME=VALUE")
    return options


def _refuse(problem: str) -> NoReturn:
    raise StoreError(
        f"cannot read the store's URL: {problem}. Give redis://HOST:PORT[/NUMBER], "
        "and in a password write / as %2F, ? as %3F and # as %23",
        reason="store_url",
    ) from None
