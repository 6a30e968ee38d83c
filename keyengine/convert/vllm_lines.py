"""Parses one line of vLLM's request logger, in which Python's reprs stand for the values."""

import ast
import re
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from keyengine.errors import LogError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r".{0,400}?[A-Z]{4,8} \d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)? \[?[\w./-]+:\d+\] ")
_MESSAGE = re.compile(
    r"Received request (?P<received>.*?): "
    r"|Request (?P<details>\S.*?) details: "
    r"|Request (?P<body>\S.*?) JSON body: "
    r"|Generated response "
)
_STRING = re.compile(r"'(?:[^'\\]++|\\.)*+'|\"(?:[^\"\\]++|\\.)*+\"")
_FIELD = re.compile(
    r"(?:^|, )(prompt|params|prompt_token_ids|prompt_embeds shape|lora_request"
    r"|prompt_adapter_request): "
)
_BRACKET_OR_COMMA = re.compile(r"[\[\](){},]")


class Message(NamedTuple):
    kind: str  # "received", "details" or "body"
    request_id: str
    text: str


def message_in(line: str) -> Message | None:
    """None for a line that is about no request's input."""
    line = _COLOUR.sub("", line)
    # Behind the usual prefix it must come first, so that no prompt can pass for a line.
    prefix = _PREFIX.match(line)
    found = _MESSAGE.search(line)
    if prefix and (found is None or found.start() >= prefix.end()):
        found = _MESSAGE.match(line, prefix.end())
    if found is None or found.lastgroup is None:
        return None
    return Message(found.lastgroup, found[found.lastgroup], line[found.end() :].rstrip())


def fields_of(message: Message) -> dict[str, str]:
    """The repr of each value of "NAME: VALUE, NAME: VALUE."."""
    text = message.text
    if not text.endswith("."):
        raise LogError("vLLM's line is cut short")
    names = list(_FIELD.finditer(_blanked(text)))
    return {
        name[1]: text[name.end() : following.start() if following else -1]
        for name, following in zip_longest(names, names[1:])
    }


def argument(call: str, name: str) -> Any:
    """The value of `name` in "Class(name=VALUE, ...)", or None if it has none."""
    blank = _blanked(call)
    start = re.search(rf"[( ]{name}=", blank)
    if start is None:
        return None
    depth = 0
    for mark in _BRACKET_OR_COMMA.finditer(blank, start.end()):
        if not depth and mark[0] in ",)":
            return _literal(call[start.end() : mark.start()], name)
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
    raise LogError("vLLM's line is cut short")


def tokens_in(text: str) -> list[Any]:
    try:
        return msgspec.json.decode(text, type=list[int])
    except (msgspec.DecodeError, ValueError):
        raise LogError("the line's prompt_token_ids are cut short, or are no list") from None


def _literal(text: str, name: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise LogError(f"the line's {name} cannot be read") from None


def _blanked(text: str) -> str:
    """With the inside of each string hidden, since a prompt can hold anything."""
    return _STRING.sub(lambda string: "_" * len(string[0]), text)
