"""Schema 2, written plainly from docs/spec.md and its pages. It is the judge of the fast path.

It shares no code with the rest of the package. A config and a request are dicts in the shape of a
config file and of a log line. What the spec refuses raises `Refused`, with the rule's name.
"""

from keyengine.schema.reference.chunks import built_in_extra_keys, keys
from keyengine.schema.reference.content import adapter_digest, media_id
from keyengine.schema.reference.names import parse_key, stored_names
from keyengine.schema.reference.request import parse_line
from keyengine.schema.reference.values import Refused, encode

__all__ = [
    "Refused",
    "adapter_digest",
    "built_in_extra_keys",
    "encode",
    "keys",
    "media_id",
    "parse_key",
    "parse_line",
    "stored_names",
]
