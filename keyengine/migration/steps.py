"""How far each script is for one deployment, in the store's state record."""

from typing import Literal

from keyengine.migration.journal import Journal
from keyengine.migration.script import Script
from keyengine.stores import Store
from keyengine.stores.erasures import ERASED
from keyengine.stores.state import StepState, StoreState, read_state, write_state


def has_history(store: Store) -> bool:
    """Whether the store has any record of an `apply`. Some stay even after a rollback."""
    return any(not name.startswith(ERASED) for name in store.record_names())


class Steps:
    def __init__(self, store: Store, deployment: str) -> None:
        self._store = store
        self._deployment = deployment

    def statuses(self) -> dict[str, str]:
        steps = read_state(self._store).steps
        return {step.script: step.status for step in steps if step.deployment == self._deployment}

    def journal(self, script: Script) -> Journal:
        return Journal(self._store, script.name, self._deployment)

    def mark(self, script: Script, status: Literal["started", "applied", "pruned"] | None) -> None:
        own = (self._deployment, script.name)
        steps = [s for s in read_state(self._store).steps if (s.deployment, s.script) != own]
        if status is not None:
            schemas = script.from_schema, script.to_schema
            steps.append(StepState(script.name, self._deployment, *schemas, status))
        steps.sort(key=lambda step: (step.deployment, step.script))
        reached = [s.from_schema if s.status == "started" else s.to_schema for s in steps]
        write_state(self._store, StoreState(schema=max(reached, default=None), steps=tuple(steps)))

    def advance(self, script: Script, status: Literal["started", "applied"]) -> None:
        """A step that was pruned stays so."""
        if self.statuses().get(script.name) not in (status, "pruned"):
            self.mark(script, status)
