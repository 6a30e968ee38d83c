"""Numbered records of a store, with an index that shows when one of them is lost."""

import msgspec

from keyengine.errors import MigrationError
from keyengine.stores import Store


class Pages:
    def __init__(self, store: Store, title: str) -> None:
        self._store = store
        self._prefix = f"{title}-"
        self.index_name = f"pages-{title}"
        self.names = [name for name in store.record_names() if name.startswith(self._prefix)]
        index = store.read_record(self.index_name)
        self.has_index = index is not None  # the first release wrote none
        self.lost = sorted(set(self._listed(index)) - set(self.names))
        self._next = 1 + max(map(self._number, self.names + self.lost), default=-1)

    def _listed(self, index: bytes | None) -> list[str]:
        try:
            numbers = [] if index is None else msgspec.json.decode(index, type=list[int])
        except msgspec.DecodeError:
            raise MigrationError(
                f"the record {self.index_name} of the store {self._store.url} is damaged; restore "
                "it, or remove it"
            ) from None
        return list(map(self._name, numbers))

    def _name(self, number: int) -> str:
        return f"{self._prefix}{number:09}"

    def _number(self, name: str) -> int:
        return int(name.removeprefix(self._prefix))

    def append(self, content: bytes) -> str:
        name = self._name(self._next)
        self._store.write_record(name, content)
        self.names.append(name)
        self._next += 1
        return name

    def write_index(self) -> None:
        """From here on, each page that has been written is missed if it vanishes."""
        numbers = sorted(map(self._number, self.names + self.lost))
        self._store.write_record(self.index_name, msgspec.json.encode(numbers))
        self.has_index = True

    def vanished(self) -> list[str]:
        return sorted(set(self.names) - set(self._store.record_names()))

    def clear(self) -> None:
        # The index goes first: a run that is killed here must not look like a loss.
        self._store.write_record(self.index_name, None)
        self.lost = []
        while self.names:
            self._store.write_record(self.names.pop(), None)
