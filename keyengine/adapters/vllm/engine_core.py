"""The two things that only vLLM's `EngineCore` can do for a scheduler. Neither is needed."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.weights import LoadedWeights


class EngineCoreLink:
    """Make it while the core makes its scheduler. With no core on the stack it does nothing.

    Its references are weak: an engine in the caller's process frees its memory by their count.
    """

    def __init__(self, weights: LoadedWeights) -> None:
        core = _calling_core()
        self._core = None if core is None else weakref.ref(core)
        self._weights = weights
        self._reports_loads = False

    def stop_stock_hashing(self) -> None:
        """The core makes its hasher after its scheduler, so this must wait for a request."""
        core: Any = self._core and self._core()
        if core is not None:
            core.request_block_hasher = None

    def report_loads(self) -> bool:
        """Whether the weights now hear of each LoRA that is loaded or removed."""
        executor = getattr(self._core and self._core(), "model_executor", None)
        if executor is None or self._reports_loads:
            return self._reports_loads
        weights = self._weights
        add = _weakly(executor.add_lora)
        remove = _weakly(executor.remove_lora)

        def add_lora(lora_request: LoRARequest) -> Any:
            with weights.loading(lora_request):
                return add()(lora_request)

        def remove_lora(lora_id: int) -> Any:
            result = remove()(lora_id)
            weights.removed(lora_id)
            return result

        executor.add_lora = add_lora
        executor.remove_lora = remove_lora
        self._reports_loads = True
        return True


def _weakly(method: Callable[..., Any]) -> Callable[[], Any]:
    """What is no method is the wrapper of another connector's link, which is weak already."""
    return weakref.WeakMethod(method) if inspect.ismethod(method) else lambda: method


def _calling_core() -> Any:
    """vLLM passes a scheduler no reference to its core."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "EngineCore.__init__":
            is_of_vllm = frame.f_globals.get("__name__") == "vllm.v1.engine.core"
            return frame.f_locals["self"] if is_of_vllm else None
        frame = frame.f_back
    return None
