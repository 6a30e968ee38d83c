"""Tells whether a model in memory still has the weights of a checkpoint on disk.

Other engines name weights by their revision. A model may take that name only if nobody has edited
it, and nothing but a comparison shows that.
"""

import enum
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from keyengine.adapters.common.config_file import find_folder
from keyengine.adapters.common.revision import cached_snapshots
from keyengine.adapters.transformers import structure, weights
from keyengine.adapters.transformers.untouched import randomness_kept
from keyengine.errors import printable

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_LAYER = re.compile(r".*?\.[0-9]+\.|")
_ROUNDING = 1e-6  # devices compute a table of frequencies with other last bits

_Saved: TypeAlias = dict[str, Callable[[], Any]]  # reads each of a checkpoint's tensors

_logger = logging.getLogger("keyengine")


class Match(enum.Enum):
    SAME = enum.auto()
    EDITED = enum.auto()
    UNKNOWN = enum.auto()  # no weight file is at hand


class Origin(NamedTuple):
    folder: Path | None = None
    match: Match = Match.UNKNOWN


def find_origin(model: Any, stated: Mapping[str, Any]) -> Origin:
    """A model does not record its commit, so each one in the hub's cache is tried."""
    source = str(model.config.name_or_path or stated.get("model") or "")
    revision = str(stated.get("revision") or "") or None
    likeliest = find_folder(source, revision) if source else None
    folders = [] if likeliest is None else [likeliest]
    if likeliest and likeliest.name != revision and not os.path.exists(source):
        folders += [folder for folder in cached_snapshots(source) if folder != likeliest]
    if difference := _attempt(_first_edited_table, model):
        return _edited(likeliest, difference)
    for file in filter(None, map(_weight_file, folders)):
        found = _attempt(_first_edited_weight, model, file)
        if found is None:
            return Origin(file.parent, Match.SAME)
        difference = difference or found
    return _edited(likeliest, difference) if difference else Origin(likeliest)


def _edited(folder: Path | None, difference: str) -> Origin:
    _logger.warning(
        "this model is not as its checkpoint loads (%s), so it shares KV with no other engine",
        printable(difference),
    )
    return Origin(folder, Match.EDITED)


def _attempt(find: Callable[..., str | None], *arguments: Any) -> str | None:
    """What cannot be compared counts as different. Readers and model classes raise many kinds."""
    try:
        name = find(*arguments)
    except Exception as error:
        return f"the comparison failed with {error!r}"
    return name and f"{name} differs"


def _first_edited_table(model: Any) -> str | None:
    """Of the buffers that no file holds, such as RoPE's. A load computes them from the config."""
    import torch

    built = structure.built_anew(model)
    if built is None:
        return type(model).__name__
    names = [name for name, _ in built.named_non_persistent_buffers()]
    for name in names:
        path, _, leaf = name.rpartition(".")
        empty = torch.empty_like(built.get_buffer(name), device="cpu")
        built.get_submodule(path).register_buffer(leaf, empty, persistent=False)
    with randomness_kept(model.device):
        built.initialize_weights()
    actual = dict(weights.base_weights(model))
    for name in names:
        expected = built.get_buffer(name)
        # A load keeps frequencies in float32. A later cast rounds them, which moves late positions.
        dtype = expected.dtype if "inv_freq" in name else actual[name].dtype
        table = actual[name].cpu().to(dtype)
        if not torch.allclose(table, expected.to(dtype), rtol=_ROUNDING, atol=0):
            return str(name)
    return None


def _first_edited_weight(model: Any, file: Path) -> str | None:
    import torch

    saved = _saved_tensors(file)
    prefix = f"{model.base_model_prefix}."
    compared = set()
    missing = {}
    for name, tensor in _as_saved(model):
        read = saved.get(name) or saved.get(name.removeprefix(prefix)) or saved.get(prefix + name)
        if read is None:
            missing[name] = tensor
            continue
        expected = read()
        is_narrowed = tensor.dtype not in (model.dtype, expected.dtype, torch.float32)
        if is_narrowed or not torch.equal(tensor, expected.to(tensor.device, tensor.dtype)):
            return name
        compared.add(tensor.data_ptr())
    # A file holds tied weights once.
    return next((name for name in missing if missing[name].data_ptr() not in compared), None)


def _as_saved(model: Any) -> Iterator[tuple[str, Any]]:
    """A load renames and fuses tensors. Undoing that copies them, so it goes layer by layer."""
    from transformers.core_model_loading import revert_weight_conversion

    computed = {name for name, _ in structure.built_anew(model).named_non_persistent_buffers()}
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in weights.base_weights(model):
        if name not in computed:
            layers[_LAYER.findall(name)[0]][name] = tensor.detach()
    for tensors in layers.values():
        yield from revert_weight_conversion(model, tensors).items()


def _weight_file(folder: Path) -> Path | None:
    """An index comes first, as it does for the servers."""
    files = (folder / f"{name}{suffix}" for name in _WEIGHT_FILES for suffix in (".index.json", ""))
    return next(filter(Path.is_file, files), None)


def _saved_tensors(first: Path) -> _Saved:
    import safetensors
    import torch

    files = {first}
    if first.suffix == ".json":
        index = json.loads(first.read_bytes())["weight_map"]
        files = {first.with_name(name) for name in index.values()}
    saved: _Saved = {}
    for file in files:
        if file.suffix == ".safetensors":
            opened = safetensors.safe_open(file, "pt")
            names = opened.keys()
            saved |= {name: partial(opened.get_tensor, name) for name in names}
        else:
            tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
            saved |= {name: partial(tensors.get, name) for name in tensors}
    return saved
