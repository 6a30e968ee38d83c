"""One run's log. Every script gets all of it, and it is checked and counted once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

from msgspec.structs import replace

from keyengine._util.batches import batched
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, MigrationError, quote
from keyengine.logs import LogEntry
from keyengine.migration.reports import Report
from keyengine.migration.spool import Spool

_MOST_ERRORS_SHOWN = 20
_RECORDS_OF_A_LONG_LOG = 500
_READ_AHEAD = 32  # so that the parser stays in the CPU's caches
EDGES = ("earlier", "unclosed")  # the gaps before and after a node's records


class Reading:
    def __init__(
        self,
        log: Iterable[LogEntry],
        engine: KeyEngine,
        lora_digests: Mapping[str, str],
        report: Report,
        when_long: Callable[[], None],
    ) -> None:
        self._log = log
        self._engine = engine
        self._lora_digests = lora_digests
        self._report = report
        self._when_long = when_long
        self._unread = self._first_pass()
        self._kept: Spool[LogEntry] | None = None
        self._is_all_kept = True
        self._refused = 0
        self.may_be_read_again = False
        self.is_finished = False
        self.gaps: Counter[str] = Counter()  # by cause
        self.unknown_writers = 0
        self.first_unknown_writer: LogEntry | None = None

    def entries(self) -> Iterator[LogEntry]:
        """The readable records. A pipe is read once, so they are kept for a later script."""
        if not self._is_all_kept:
            yield from self._again()
            return
        yield from self._kept or ()
        for entry in self._unread:
            if self.may_be_read_again:
                self._kept = self._kept or Spool()
                self._kept.append(entry)
            else:
                self._is_all_kept = False
            yield entry

    def _again(self) -> Iterator[LogEntry]:
        if isinstance(self._log, Iterator) or not self.is_finished:
            raise MigrationError(
                "the last script reads the log a second time, and this log can be read only once; "
                "read it in one pass, or pass a list"
            )
        return (entry for entry in self._log if not _is_unreadable(entry))

    def _first_pass(self) -> Iterator[LogEntry]:
        report = self._report
        for entry in chain.from_iterable(batched(self._log, _READ_AHEAD)):
            if _is_unreadable(entry):
                self._count_unreadable(entry)
                continue
            if entry.namespace is not None:
                self._check_writer(entry)
            if entry.gap is not None:
                self.gaps[entry.gap] += 1
            elif entry.unknown_writer is not None:
                self.unknown_writers += 1
                self.first_unknown_writer = self.first_unknown_writer or entry
            else:
                report.requests += 1
                if report.requests == _RECORDS_OF_A_LONG_LOG:
                    self._when_long()
            yield entry
        self.is_finished = True

    def whole_requests(self) -> Iterator[LogEntry]:
        """For a script that knows no other kind of record, to which those are unreadable."""
        refused = 0
        for entry in self.entries():
            if entry.known is not None:
                yield self.with_digest(entry)
            elif entry.gap not in EDGES:
                refused += 1
                if refused > self._refused:
                    self._refused = refused
                    self._count_unreadable(entry)

    def with_digest(self, entry: LogEntry) -> LogEntry:
        lora = entry.known and entry.known.lora
        if entry.known is None or not lora or lora.digest or lora.name not in self._lora_digests:
            return entry
        named = replace(lora, digest=self._lora_digests[lora.name])
        return replace(entry, known=entry.known.replace(lora=named))

    def _count_unreadable(self, entry: LogEntry) -> None:
        report = self._report
        report.unreadable_lines += 1
        if len(report.log_errors) < _MOST_ERRORS_SHOWN:
            report.log_errors.append(f"{entry.where}: {entry.error}")

    def _check_writer(self, entry: LogEntry) -> None:
        engine = self._engine
        pairs: dict[str, tuple[object, object]] = {}
        pairs["namespace"] = (entry.namespace, engine.namespace_id)
        if entry.target is not None:
            pairs["layout"] = (entry.layout, engine.scope.layout)
            pairs["target"] = (entry.target, engine.config.target)
        for what, (theirs, ours) in pairs.items():
            if theirs != ours:
                raise ConfigError(
                    f"{entry.where} of the log is from a node whose {what} is {quote(theirs)}, and "
                    f"this config's is {quote(ours)}, so that node would never ask for the "
                    "promoted entries; nothing was changed. Use the config that "
                    "keyengine.write_config wrote there. If the log is of several models or "
                    "weight versions, give only the files of this one",
                    reason="other_namespace",
                )
        self._report.is_namespace_checked = True

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


def _is_unreadable(entry: LogEntry) -> bool:
    return entry.known is None and not (entry.gap or entry.unknown_writer or entry.keyed)
