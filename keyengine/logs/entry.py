from msgspec import Struct

from keyengine.errors import IdentityError, KeyEngineError
from keyengine.logs.keyed import Keyed
from keyengine.request import Request


class Outcome(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What the cache did for a request: what it loaded and under which schema, or why nothing."""

    hit_tokens: int = 0
    hit_schema: int | None = None
    bypass_reason: str | None = None


class LogEntry(Struct, frozen=True):
    """One record of a log. It has `known`, or else the `error` that says why it holds no request.

    A record with `gap`, `unknown_writer` or `keyed` is sound, but it too holds no request.
    """

    line: int
    request_id: str | int | None = None
    known: Request | None = None  # all that the log holds of the request
    error: KeyEngineError | None = None
    timestamp: float | None = None
    bypassed: bool = False
    has_embeds: bool = False
    source: str | None = None  # the file, where several are read
    namespace: str | None = None
    outcome: Outcome | None = None
    started: float | None = None
    dropped: int = 0  # at least so many requests were lost, between `started` and `timestamp`
    unknown_writer: str | None = None  # why its tokens are unknown
    keyed: Keyed | None = None
    gap: str | None = None  # why they were lost
    output_unknown: bool = False  # the request went on to generate tokens that are not here
    layout: str | None = None  # the writer's, like `namespace`; it is known if `target` is
    target: str | None = None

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

    @property
    def where(self) -> str:
        """The record's place, for a message."""
        return f"line {self.line}" if self.source is None else f"{self.source}, line {self.line}"

    @property
    def is_unreadable(self) -> bool:
        """Whether the record itself is bad."""
        is_other_kind = self.gap or self.unknown_writer or self.keyed
        return self.error is not None and not is_other_kind
