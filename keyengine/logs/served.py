"""The record of a request that an engine has served."""

from functools import lru_cache
from typing import Any, NamedTuple

from keyengine.engine import KeyEngine
from keyengine.errors import KeyEngineError
from keyengine.logs.entry import Outcome
from keyengine.logs.keying import RecordKeyer
from keyengine.logs.requests import encode_record
from keyengine.request import Request

_keyer_of = lru_cache(maxsize=4)(RecordKeyer)


class Served(NamedTuple):
    request_id: str
    request: Request | str  # or the reason why it cannot be read
    engine: KeyEngine  # of the weights that it was keyed for
    outcome: Outcome
    bypassed: bool

    def line(self, envelope: dict[str, Any], *, keys_only: bool) -> bytes:
        """A request that no record can hold is kept as an unknown writer."""
        record = {
            "request_id": self.request_id.encode(errors="backslashreplace").decode(),
            **envelope,
            "namespace": self.engine.namespace_id,
            "layout": self.engine.scope.layout,
            "target": self.engine.config.target,
            "outcome": self.outcome,
            "bypassed": self.bypassed,
        }
        request = self.request
        if isinstance(request, str):
            return encode_record(record | {"unknown_writer": _unloggable(request)})
        try:
            if not keys_only:
                return encode_record(record, request)
            keyed = _keyer_of(self.engine).keyed(request)
            has_embeds = request.prompt_embeds is not None
            return encode_record(record | {"prompt_embeds": has_embeds, "keyed": keyed})
        except KeyEngineError as error:
            return encode_record(record | {"unknown_writer": _unloggable(error.reason)})


def _unloggable(reason: str) -> str:
    # The error's own words may quote the request.
    return f"the engine could not put it into a record ({reason})"
