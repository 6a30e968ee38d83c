"""What a line of input can turn out to be."""

from typing import Any, NamedTuple

from keyengine.request import Request
from keyengine.request.identity import LoRA


class Origin(NamedTuple):
    where: str  # the file and the line
    request_id: str | int | None = None
    timestamp: float | None = None


class Known(NamedTuple):
    origin: Origin
    requests: list[Request]  # a completion may have several prompts
    hides_salt: bool = False  # and its media: the source does not show whether it had any


class Unknown(NamedTuple):
    """Something was served, and its tokens are not to be had."""

    origin: Origin
    why: str


class Record(NamedTuple):
    """A line that is a request log's already."""

    line: bytes
    requests: int


class LoggedLoRA(NamedTuple):
    """The LoRA that an engine's log names for a request, or None for the base model."""

    lora: LoRA | None


class Body(NamedTuple):
    """A request as a client sent it, which has yet to be rendered."""

    origin: Origin
    fields: dict[str, Any]
    logged: LoggedLoRA | None = None  # if None, its `model` decides


Converted = Known | Unknown | Record
Item = Converted | Body
