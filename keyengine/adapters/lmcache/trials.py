"""Admits the installed LMCache. One that is newer than the tested ones must have all that we use.

That shows only that the calls fit. Where a release's bytes are not known to be those of the others,
its name goes into the layout.
"""

import dataclasses
import dis
import inspect
import logging
from collections.abc import Collection, Iterator
from inspect import Parameter
from typing import Any

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.kv_groups import read_groups
from keyengine.adapters.lmcache.uses import Call, Part, Use, uses_of
from keyengine.adapters.lmcache.versions import SUPPORTED, LMCacheRelease
from keyengine.adapters.vllm.options import Options
from keyengine.errors import ConfigError

RELEASE_ENTRY = "lmcache.release"

_OPTION = "keyengine.try_lmcache"
_logger = logging.getLogger("keyengine")
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def admit_connector(
    vllm_config: Any, kv_cache_config: Any, waived: Collection[str], *parts: Part
) -> dict[str, str]:
    """The entries that the engine's layout needs."""
    release = admit_release(*parts, tried=Options.read(vllm_config).try_lmcache, option=_OPTION)
    speculation = vllm_config.speculative_config
    models = [vllm_config.model_config, speculation and speculation.draft_model_config]
    groups = read_groups(vllm_config, kv_cache_config)
    is_alike = release.stores_like_newest(
        device_type=vllm_config.device_config.device_type,
        is_recurrent=any(group.keeps == "state" for group in groups),
        is_sparse=any(_has_indexer(model.hf_text_config.to_dict()) for model in models if model),
    )
    if is_alike or RELEASE_ENTRY in waived:
        return {}
    _logger.warning(
        "LMCache %s may store this model's KV in other bytes than %s, so this engine shares schema "
        "2 entries only with those on its release; if they are alike, add %s to waive in the "
        "keyengine config",
        release.name,
        SUPPORTED,
        RELEASE_ENTRY,
    )
    return {RELEASE_ENTRY: release.name}


def _has_indexer(model_settings: dict[str, Any]) -> bool:
    return any(
        name.startswith(("index_", "indexer_", "sparse_attention")) for name in model_settings
    )


def admit_release(*parts: Part, tried: str | None, option: str) -> LMCacheRelease:
    """`tried` is the value of `option`."""
    release = LMCacheRelease.installed()
    release.check_is_named(tried, option)
    if not release.is_tested:
        require(*parts)
        _logger.warning("keyengine was not tested with LMCache %s, but its calls fit", release.name)
    return release


def require(*parts: Part) -> None:
    """Raises if an untested release lacks anything that these parts use."""
    release = LMCacheRelease.installed()
    if not release.is_tested and (found := faults(*parts)):
        listed = "".join(f"\n  {fault}" for fault in found)
        raise ConfigError(
            f"LMCache {release.name} lacks what keyengine uses; install it with "
            f"pip install 'lmcache=={SUPPORTED}.*'. It differs in:{listed}",
            reason="lmcache_version",
        )


def faults(*parts: Part) -> list[str]:
    return list(dict.fromkeys(fault for use in uses_of(*parts) for fault in _faults_of(use)))


def _faults_of(use: Use) -> Iterator[str]:
    try:
        module = stock.module(use.module)
    except Exception as error:
        # Whatever its import raises, the other faults are still worth naming.
        yield f"{use.module} cannot be imported: {error}"
        return
    if use.name not in dir(module):
        yield f"{use.module}.{use.name} is missing"
        return
    owner = getattr(module, use.name)
    if use.member and use.member not in (dir(owner) if use.call else members_of(owner)):
        yield f"{use} is missing"
    elif use.call:
        yield from (f"{use} {fault}" for fault in _call_faults(owner, use.member, use.call))


def members_of(owner: Any) -> set[str]:
    """Those of the class, and those that its methods give to an instance."""
    names = set(dir(owner))
    if dataclasses.is_dataclass(owner):
        names.update(field.name for field in dataclasses.fields(owner))
    for _, method in inspect.getmembers(owner, inspect.isfunction):
        steps = dis.get_instructions(inspect.unwrap(method))
        names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return names


def _call_faults(owner: Any, member: str | None, call: Call) -> Iterator[str]:
    target = getattr(owner, member) if member else owner
    if not callable(target):
        yield "cannot be called"
        return
    parameters = list(inspect.signature(target).parameters.values())
    if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
        return  # a decorator hides the signature
    if member and inspect.isfunction(inspect.getattr_static(owner, member)):
        del parameters[0]  # self
    # A parameter with another name has often got another meaning, as `token_ids` did in 0.5.7.
    leading = [each.name for each in parameters if each.kind in _BY_POSITION]
    if leading[: len(call.positional)] != call.positional:
        yield f"takes ({', '.join(leading)}), and is given ({', '.join(call.positional)})"
        return
    try:
        inspect.Signature(parameters).bind(*call.positional, **dict.fromkeys(call.keywords))
    except TypeError as error:
        yield f"does not fit the call: {error}"
