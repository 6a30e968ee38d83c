"""The operator's maps from LoRA names to digests."""

import json
import tomllib
from collections.abc import Iterable
from typing import IO, Any

import msgspec

from keyengine._util.textfile import READ_ERRORS, open_text
from keyengine.errors import ConfigError, RequestError, quote
from keyengine.request.identity import LoRA


def read_digests(files: Iterable[IO[bytes]]) -> dict[str, str]:
    digests: dict[str, str] = {}
    for file in files:
        for name, digest in _read_map(file):
            if digests.setdefault(name, digest) != digest:
                raise ConfigError(f"--lora-digests gives {quote(name)} two digests; give one")
    return digests


def _read_map(file: IO[bytes]) -> list[tuple[str, str]]:
    try:
        text = open_text(file).read()
        is_json = text.lstrip()[:1] == "{"
        # As pairs, since a decoder keeps only the last of two equal names.
        parsed: Any = (
            json.loads(text, object_pairs_hook=list) if is_json else [*tomllib.loads(text).items()]
        )
        pairs = msgspec.convert(parsed, list[tuple[str, str]])
        for name, digest in pairs:
            LoRA(name, digest)
    except (*READ_ERRORS, msgspec.DecodeError, ValueError, RecursionError, RequestError) as error:
        raise ConfigError(
            f'--lora-digests must map names to digests, as in {{"sql": "ab12"}}: {error}'
        ) from None
    return pairs
