"""vLLM configures only its own logger, and Python prints any other's warning as bare text."""

import logging


def log_as_vllm_does() -> None:
    """Give keyengine's lines vLLM's time and level, unless the operator has routed them."""
    ours = logging.getLogger("keyengine")
    if not ours.hasHandlers():
        for handler in logging.getLogger("vllm").handlers:
            ours.addHandler(handler)
