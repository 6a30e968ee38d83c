"""The lookup service. docs/service.md is its manual, and docs/protocol.md defines its frames."""

from keyengine.wire.client import AsyncClient, Client
from keyengine.wire.errors import MismatchError, ProtocolError, UnavailableError
from keyengine.wire.messages import Hello, Stats
from keyengine.wire.payloads import WireKeys, WireRequest
from keyengine.wire.service import LookupServer

__all__ = [
    "AsyncClient",
    "Client",
    "Hello",
    "LookupServer",
    "MismatchError",
    "ProtocolError",
    "Stats",
    "UnavailableError",
    "WireKeys",
    "WireRequest",
]
