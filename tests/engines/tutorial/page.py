"""Reads docs/tutorial.md: its commands, and the output that it shows for them."""

import re
from typing import NamedTuple

from support import ROOT

_PART = re.compile(r"^## (?P<title>[^\n]*)|^```(?P<kind>\w+)\n(?P<text>.*?)^```", re.M | re.S)
# Log probabilities differ between CPUs, and the namespace with the model's revision.
_VARYING = re.compile(r'(?<=logprob )\S+|(?<=namespace=")\w+')


class Block(NamedTuple):
    section: str
    commands: str
    shown: str = ""


def read_blocks():
    blocks = []
    section = None
    for part in _PART.finditer((ROOT / "docs/tutorial.md").read_text()):
        if part["title"]:
            section = re.sub(r"^\d+\. |`", "", part["title"])
        elif part["kind"] == "sh":
            blocks.append(Block(section, part["text"]))
        else:
            assert part["kind"] == "text", f"nothing checks a {part['kind']} block"
            blocks[-1] = blocks[-1]._replace(shown=blocks[-1].shown + part["text"])
    return blocks


def lines_not_printed(shown, printed):
    """The lines must be printed in their order, so all after a missing one count as missing."""
    remaining = iter(_steady_lines(printed))
    return [line for line in _steady_lines(shown) if line != "..." and line not in remaining]


def _steady_lines(text):
    return [" ".join(_VARYING.sub("", line).split()) for line in text.splitlines()]
