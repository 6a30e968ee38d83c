"""Which digest a LoRA's name stands for, while requests for its earlier versions may still run."""

from typing import NamedTuple

from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.publisher import Publisher

_UNSEEN = object()


class _Source(NamedTuple):
    name: str
    slot: int
    path: str

    @classmethod
    def of(cls, request: LoRARequest) -> "_Source":
        return cls(request.lora_name, request.lora_int_id, request.lora_path)


class LoRANames:
    """A name stands for the source that was last loaded, or last seen for the first time."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._digests: dict[tuple[str, int, str], str | None] = {}
        self._present: dict[str, _Source] = {}

    def note(self, request: LoRARequest, digest: str | None) -> None:
        """None means that the engine shares no KV for it. This runs in every step."""
        # A plain tuple is quicker to make, and equals a `_Source`.
        known = self._digests.get(
            (request.lora_name, request.lora_int_id, request.lora_path), _UNSEEN
        )
        if known != digest:
            source = _Source.of(request)
            if known is _UNSEEN:
                self._present[source.name] = source
            self._set(source, digest)

    def will_be_present(self, request: LoRARequest) -> None:
        """It was loaded, so the next `note` of it counts as the first."""
        self._digests.pop(_Source.of(request), None)

    def doubt(self, slot: int) -> None:
        for source in self._present_in(slot):
            self._set(source, None)

    def removed(self, slot: int) -> None:
        for source in self._present_in(slot):
            del self._present[source.name]
            del self._digests[source]
            self._publisher.forget_lora(source.name)

    def _present_in(self, slot: int) -> list[_Source]:
        return [source for source in self._present.values() if source.slot == slot]

    def _set(self, source: _Source, digest: str | None) -> None:
        self._digests[source] = digest
        # A name that was removed is back once a request fills its slot again.
        if self._present.setdefault(source.name, source) == source:
            self._publisher.name_lora(source.name, digest)
