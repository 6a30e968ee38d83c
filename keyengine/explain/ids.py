"""Finds a record by the id that its client was given.

vLLM's scheduler knows a request as [SAMPLE_]ID[-PROMPT or _PART][-8 random hex digits], where ID is
the response's id: a prefix for the endpoint, and then random digits or the X-Request-Id header.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from keyengine.errors import ConfigError, LogError, printable, quote
from keyengine.logs import LogEntry

# How each endpoint numbers the prompts of one call.
_NUMBERING = {
    "chatcmpl-": "(?:_[0-9]+)?",
    "resp_": "(?:_[0-9]+)?",
    "generate-tokens-": "",
    **dict.fromkeys(("cmpl-", "embd-", "pooling-", "classify-", "score-"), "(?:-[0-9]+)?"),
}
_RANDOM = "-[0-9a-f]{8}"
_MOST_LISTED = 5


def _in_the_scheduler(given: str) -> re.Pattern[str]:
    spelled = re.escape(given)
    forms = [
        (spelled if given.startswith(prefix) else prefix + spelled) + f"{numbering}(?:{_RANDOM})?"
        for prefix, numbering in _NUMBERING.items()
    ]
    own = [form for form in forms if form.startswith(spelled)]
    return re.compile(f"(?:[0-9]+_)?(?:{'|'.join([spelled + _RANDOM, *(own or forms)])})")


class _Search:
    def __init__(self, given: str) -> None:
        self.given = given
        self._pattern = _in_the_scheduler(given)
        # The first of these that has a match counts.
        self._exact: list[LogEntry] = []
        self._derived: list[LogEntry] = []
        self._at_place: list[LogEntry] = []

    def offer(self, entry: LogEntry) -> None:
        name = None if entry.request_id is None else str(entry.request_id)
        if name == self.given:
            _keep(self._exact, entry)
        elif name is not None and self.given in name and self._pattern.fullmatch(name):
            _keep(self._derived, entry)
        elif entry.where == self.given:
            _keep(self._at_place, entry)

    @property
    def matches(self) -> list[LogEntry]:
        return self._exact or self._derived or self._at_place


def _keep(matches: list[LogEntry], entry: LogEntry) -> None:
    if len(matches) <= _MOST_LISTED and not any(is_copy(entry, each) for each in matches):
        matches.append(entry)


def is_copy(a: LogEntry, b: LogEntry) -> bool:
    """Whether they are one record, as where two pieces of a log overlap."""
    if a.is_unreadable or b.is_unreadable:
        return False
    return replace(a, line=b.line, source=b.source, error=b.error) == b


def find_by_ids(log: Iterable[LogEntry], ids: Sequence[str]) -> list[LogEntry]:
    """The one record of each id. An id may also be a record's place, such as "line 7"."""
    searches = [_Search(given) for given in ids]
    unsearchable = 0
    first = None
    for entry in log:
        if entry.request_id is None and (entry.is_unreadable or entry.gap):
            unsearchable += entry.dropped or 1
            first = first or entry
        if not entry.gap:
            for search in searches:
                search.offer(entry)
    for search in searches:
        if len(search.matches) > 1:
            raise ConfigError(_ambiguous(search), reason="ambiguous_id")
        if search.matches:
            continue
        if first is None:
            raise ConfigError(f"no request has the id {quote(search.given)}", reason="unknown_id")
        raise LogError(
            f"no readable request has the id {quote(search.given)}, and it may be among "
            f"{unsearchable:,} that the log does not show; the first is at {first.where}: "
            f"{first.error}"
        )
    return [search.matches[0] for search in searches]


def _ambiguous(search: _Search) -> str:
    listed = [f"{quote(each.request_id)} at {printable(each.where)}" for each in search.matches]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = ["more"]
    return (
        f"the id {quote(search.given)} fits several requests: {'; '.join(listed)}. Give one's "
        f"whole id, or its place, as in --id {search.matches[0].where!r}"
    )
