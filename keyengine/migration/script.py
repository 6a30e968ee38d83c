"""What a migration script is given and returns, and how the scripts are found."""

import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from keyengine.engine import KeyEngine
from keyengine.errors import MigrationError
from keyengine.logs import LogEntry
from keyengine.migration.reading import Reading
from keyengine.migration.reports import Report
from keyengine.stores import Entry, Store
from keyengine.targets import StoredName

_SCRIPT_FILE = re.compile(r"[0-9]{4}_\w+\.py")


class Verdict(NamedTuple):
    """Either the entry's new name, or the reason why it gets none."""

    new_name: str | None = None
    reason: str | None = None


class Judge(Protocol):
    """Decides for each old entry. It writes nothing: the runner does that, and can undo it."""

    def judge(self, entries: Sequence[tuple[Entry, StoredName]]) -> list[Verdict]: ...

    def advice(self, store: Store) -> list[str]:
        """Notes for the operator, asked for once every entry is judged."""

    def close(self) -> None: ...


@dataclass
class Context:
    """What a migration script's `plan` is given."""

    engine: KeyEngine
    store: Store  # to read from; only the runner writes
    trust_log: bool
    _reading: Reading
    _report: Report

    def note(self, text: str) -> None:
        if text not in self._report.notes:
            self._report.notes.append(text)

    def requests(self) -> Iterator[LogEntry]:
        """The log's whole requests, with the LoRA digests that the operator supplied.

        Any other record counts as unreadable, so that `apply` refuses. `Ledger.read` takes all.
        """
        return self._reading.whole_requests()


def reading_of(context: Context) -> Reading:
    return context._reading


class Script(NamedTuple):
    name: str
    from_schema: int
    to_schema: int
    plan: Callable[[Context], Judge | None]


def load_scripts(folder: Path | None = None) -> list[Script]:
    """The scripts in order. Each must start at the schema where the one before ends."""
    files = sorted((folder or _shipped_folder()).iterdir())
    scripts = [_load(file) for file in files if _SCRIPT_FILE.fullmatch(file.name)]
    for index, script in enumerate(scripts):
        start = scripts[index - 1].to_schema if index else script.from_schema
        if not start == script.from_schema < script.to_schema:
            raise MigrationError(
                f"the script {script.name} goes from schema {script.from_schema} to "
                f"{script.to_schema}; it must go up from {start}"
            )
    return scripts


def _shipped_folder() -> Path:
    installed = Path(__file__).with_name("scripts")
    return installed if installed.is_dir() else Path(__file__).parents[2] / "migration"


def _load(file: Path) -> Script:
    spec = importlib.util.spec_from_file_location(f"keyengine.migration.scripts.{file.stem}", file)
    assert spec is not None and spec.loader is not None  # true of any .py path
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name in ("FROM_SCHEMA", "TO_SCHEMA", "plan"):
        if not hasattr(module, name):
            raise MigrationError(f"the script {file.stem} does not define {name}")
    return Script(file.stem, module.FROM_SCHEMA, module.TO_SCHEMA, module.plan)
