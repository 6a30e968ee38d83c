"""Requests for LMCache's stock TensorRT-LLM connectors, which read nothing but their tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.adapters.common.bypass import Bypasses
from keyengine.adapters.common.carrier import carrier_address, check_carries
from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.common.portable_lora import LoRADialect
from keyengine.adapters.trtllm.requests import known_folder, read_request
from keyengine.engine import KeyEngine
from keyengine.errors import KeyEngineError
from keyengine.request.identity import LoRA


class CarrierRequests:
    """Dresses requests for LMCache's stock connectors, which read nothing but their tokens."""

    def __init__(self, engine: KeyEngine, adapters: Mapping[int, LoRA] | None = None) -> None:
        check_carries(engine)
        self._engine = engine
        self._stated_loras = dict(adapters or {})
        self._loras = LoRAWatch()
        self._dialect = LoRADialect("tensorrt-llm")
        self._bypasses = Bypasses()

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went without the cache, by reason."""
        return self._bypasses.counts

    def wrap(self, engine_request: Any) -> Any:
        """The request, except that `get_tokens` gives carrier tokens, or none if it is refused."""
        config = self._engine.config
        try:
            request = read_request(
                engine_request, self._find_lora, config.placeholder_token_ids, config.waive
            )
            return _Carrier(engine_request, carrier_address(self._engine, request).tokens)
        except KeyEngineError as error:
            self._bypasses.record(error)
            return _Carrier(engine_request, [])

    def _find_lora(self, task: int, folder: str | None) -> LoRA:
        """The engine keeps a LoRA by its number, and may or may not read the files again."""
        if task in self._stated_loras:
            return self._stated_loras[task]
        path = known_folder(task, folder)
        name = f"lora_task_id {task}"
        digest = self._loras.follow_files(task, path, lambda: Path(path), name)
        if self._engine.config.portable:
            digest += self._dialect.mark_of(digest, lambda: path)
        return LoRA(digest=digest)


class _Carrier:
    def __init__(self, source: Any, tokens: list[int]) -> None:
        self._source = source
        self._tokens = tokens

    def get_tokens(self, beam: int) -> list[int]:
        return list(self._tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)
