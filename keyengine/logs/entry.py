from msgspec import Struct

from keyengine.errors import IdentityError, KeyEngineError
from keyengine.request import Request


class LogEntry(Struct, frozen=True):
    """One record of a log. It has `known`, or else the `error` that says why it is unreadable."""

    line: int
    request_id: str | int | None = None
    known: Request | None = None  # all that the log holds of the request
    error: KeyEngineError | None = None
    timestamp: float | None = None
    bypassed: bool = False
    has_embeds: bool = False

    @property
    def request(self) -> Request:
        """The whole request. Raises the reason if the log does not hold it."""
        if self.error is not None:
            raise self.error
        if self.has_embeds or self.known is None:
            raise IdentityError(
                "the request had prompt embeddings, which a log does not hold; key it from the "
                "live request",
                reason="prompt_embeds",
            )
        return self.known
