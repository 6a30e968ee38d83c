from collections.abc import Collection, Iterable
from typing import Protocol

from keyengine.errors import ConfigError, quote
from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey


class Producer(Protocol):
    """Built with its `[producer.NAME]` options as keyword arguments, then shared by all threads."""

    @property
    def name(self) -> str:
        """Hashed into each of its extra keys, so renaming it changes them."""

    @property
    def covers(self) -> Collection[str]:
        """The request fields that it answers for, such as "lora" or "extra.steering"."""

    def extra_keys(self, request: Request) -> Iterable[ExtraKey]:
        """Depends on `request` and the options alone. Raise `RequestError` to refuse."""


def check_flag(option: str, value: object) -> bool:
    """Refuse the text "false", which would switch a safeguard the wrong way."""
    if not isinstance(value, bool):
        raise ConfigError(f"the option {option} is {quote(value)}; give true or false")
    return value
