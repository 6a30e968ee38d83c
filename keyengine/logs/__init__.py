"""Request logs: JSON Lines with a request on each line. docs/request-log.md gives the format."""

from keyengine.logs.entry import LogEntry, Outcome
from keyengine.logs.reader import read_log
from keyengine.logs.writer import LogWriter

__all__ = ["LogEntry", "LogWriter", "Outcome", "read_log"]
