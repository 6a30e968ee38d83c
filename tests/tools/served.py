"""Records as a node writes them, whole or with keys only."""

import io
import json

import msgspec

from keyengine.logs import read_log
from keyengine.logs.keying import RecordKeyer

_OF_THE_REQUEST = ("tokens", "mm", "lora", "cache_salt", "tags", "extra")


def entries(records):
    return list(read_log(io.BytesIO("\n".join(map(json.dumps, records)).encode())))


def keys_only(engine, records):
    keyer = RecordKeyer(engine)
    return [
        {name: value for name, value in record.items() if name not in _OF_THE_REQUEST}
        | {"keyed": msgspec.to_builtins(keyer.keyed(entry.known))}
        for record, entry in zip(records, entries(records), strict=True)
    ]
