"""What a model's modules hold besides their weights: their classes and their attributes.

The config tells these only until someone changes either. So they are compared with those of a
model that is built anew from the config, without weights, and the differences are keyed.
"""

import copy
import enum
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MethodType
from typing import Any, TypeAlias

from keyengine.adapters.common.spelling import AS_TABLES
from keyengine.adapters.transformers import weights
from keyengine.adapters.transformers.foreign_code import QUANTIZERS, name_of, package_of
from keyengine.adapters.transformers.untouched import randomness_kept

# For each module's path, its attributes as plain values.
Structure: TypeAlias = dict[str, dict[str, Any]]

PREFIX = "model."  # of an attribute's name in the census
_CLASS = "__class__"
_DEEPEST_VALUE = 4
_NOT_OF_THE_KV = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


def config_fields(config: Any) -> Any:
    """`from_pretrained` takes overrides of any of these, and no weight shows them."""

    def kept(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: kept(value) if isinstance(value, Mapping) else value
            for name, value in fields.items()
            if name not in _NOT_OF_THE_KV
        }

    return kept(AS_TABLES.plain(config.to_dict()))


def stamp(model: Any, ignored: Collection[str]) -> Structure:
    """A quick value that changes whenever `departures` would."""
    return _Describer(ignored, weights.stamp).structure(model)


def departures(model: Any, ignored: Collection[str]) -> dict[str, str]:
    """For each attribute that departs in any module, a digest of where and how."""
    built = built_anew(model)
    expected = {} if built is None else _Describer(ignored, weights.digest).structure(built)
    actual = _Describer(ignored, weights.digest).structure(model)
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    if not _is_made_for_its_config(model):
        found[_CLASS][""] = actual[""][_CLASS]
    for path in actual.keys() | expected.keys():
        has, should = actual.get(path, {}), expected.get(path, {})
        if has.get(_CLASS) != should.get(_CLASS):
            if not (is_quantized and _is_quantizers(path, actual)):
                found[_CLASS][path] = has
            continue
        # A quantizer adds attributes as its config says, and the namespace holds that config.
        for name in should if is_quantized and path else has.keys() | should.keys():
            if has.get(name) != should.get(name):
                found[name][path] = has.get(name)
    return {PREFIX + name: _digest(places) for name, places in sorted(found.items())}


def _is_made_for_its_config(model: Any) -> bool:
    """Only then does the config's type stand for the architecture."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    usual_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type)
    return type(model.config) is model.config_class or type(model).__name__ == usual_class


def built_anew(model: Any) -> Any:
    """None if the class needs more than a config. All of the model then counts as a departure."""
    import torch
    from transformers.initialization import meta_device_safe_creation_ops

    try:
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype  # saving a model leaves text there
        with randomness_kept(model.device), torch.device("meta"), meta_device_safe_creation_ops():
            return type(model)(config)
    except Exception:
        return None


def _is_quantizers(path: str, structure: Structure) -> bool:
    """Whether the module at `path`, or one around it, has a class that a quantizer brings."""
    while path:
        if _is_quantized_class(structure.get(path, {}).get(_CLASS, "")):
            return True
        path = path.rpartition(".")[0]
    return False


def _is_quantized_class(name: str) -> bool:
    return name.partition(".")[0] in QUANTIZERS or name.startswith("transformers.integrations.")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class _Describer:
    def __init__(
        self, ignored: Collection[str], name_tensors: Callable[[Mapping[str, Any]], Any]
    ) -> None:
        import torch
        import transformers

        self._torch = torch
        self._config_class = transformers.PreTrainedConfig
        self._ignored = {name.removeprefix(PREFIX) for name in ignored if name.startswith(PREFIX)}
        self._ignored |= vars(torch.nn.Module()).keys()
        self._name_tensors = name_tensors
        self._configs: dict[int, Any] = {}  # by id, since most modules hold the same one

    def structure(self, model: Any) -> Structure:
        return dict(self._modules(model, ""))

    def _modules(self, module: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        module = weights.without_peft(module)
        yield path, self._attributes(module)
        first_names: dict[int, str] = {}
        for name, child in module._modules.items():
            if child is None:
                continue
            # The weights' digest lists a child once, however many names it has.
            first_name = first_names.setdefault(id(child), name)
            if first_name == name:
                yield from self._modules(child, f"{path}.{name}")
            else:
                yield f"{path}.{name}", {_CLASS: f"the same as {first_name}"}

    def _attributes(self, module: Any) -> dict[str, Any]:
        cls = type(module)
        found = {_CLASS: name_of(cls)}
        # These keep scratch values, which differ from call to call.
        if package_of(cls) in QUANTIZERS:
            return found
        for name, value in vars(module).items():
            if name in self._ignored or value is None:
                continue
            is_method = callable(value) and callable(getattr(cls, name, None))
            if not is_method:  # `foreign_code` judges those
                found[name] = self._plain(value, _DEEPEST_VALUE)
        return found

    def _plain(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, self._torch.Tensor):
            return "no data" if value.is_meta else self._name_tensors({"an attribute": value})
        if isinstance(value, self._config_class):
            if id(value) not in self._configs:
                self._configs[id(value)] = config_fields(value)
            return self._configs[id(value)]
        if isinstance(value, float | bytes | range | slice | enum.Enum | self._torch.dtype):
            return repr(value)
        if hasattr(value, "__array__") and hasattr(value, "tolist"):
            return repr(value.tolist())
        if depth == 0:
            return name_of(value)
        return self._plain_parts(value, functools.partial(self._plain, depth=depth - 1))

    def _plain_parts(self, value: Any, plain: Callable[[Any], Any]) -> Any:
        if isinstance(value, Mapping):
            return {str(name): plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        if isinstance(value, functools.partial):
            return [plain(part) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, MethodType):
            return name_of(value.__func__)
        if hasattr(value, "__qualname__"):
            return name_of(value)
        # A cached property is there or not, by whether the model has run.
        fields = {
            name: field
            for name, field in getattr(value, "__dict__", {}).items()
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
        }
        return [name_of(value), plain(fields)]
