"""Lets keyengine run or build a model, and leave no trace for its caller."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def randomness_kept(device: Any) -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        is_host = device.type in ("cpu", "meta")
        devices = {"devices": []} if is_host else {"devices": [device], "device_type": device.type}
        stack.enter_context(torch.random.fork_rng(**devices))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextmanager
def model_kept(model: Any) -> Iterator[None]:
    """Some models rebuild a table or swap a module when they see a short prompt."""
    tables = [vars(holder) for holder in [*model.modules(), model.config]]
    with ExitStack() as stack:
        for table in tables:
            if getattr(model, "hf_quantizer", None) is None:
                for each in [table, *(item for item in table.values() if isinstance(item, dict))]:
                    stack.callback(_put_back, each, dict(each))
            else:
                # A quantizer may unpack its weights in the first run, which cannot be undone.
                names = table.keys() & {"training", "generation_config"}
                stack.callback(table.update, {name: table[name] for name in names})
        yield


def _put_back(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    for name in table.keys() - content.keys():
        del table[name]
    table.update(content)
