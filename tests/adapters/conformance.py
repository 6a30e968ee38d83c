"""What the adapters' conformance tests share."""

import hashlib

from msgspec.structs import replace

from keyengine.testing import check_connector
from support import make_engine

CHUNK = 8
ENGINE = make_engine(chunk_size=CHUNK)
# An engine that always hashes its media has no place for a counter or a client's uuid.
ALWAYS_HASHED = ["mm.counter_id", "mm.uuid"]


def with_hashed_ids(request):
    hashed = (hashlib.sha256(item.identifier.encode()).hexdigest() for item in request.mm)
    pairs = zip(request.mm, hashed, strict=True)
    return request.replace(mm=[replace(item, identifier=digest) for item, digest in pairs])


def check(keys_of, *unsupported, **options):
    check_connector(keys_of, chunk_size=CHUNK, unsupported=unsupported, **options)
