"""Admits the installed LMCache. One that is newer than the tested ones must have all that we use.

That shows only that the calls fit. Nobody has compared its bytes, so its name goes into the layout.
"""

import dataclasses
import dis
import inspect
import logging
from collections.abc import Collection, Iterator
from inspect import Parameter
from typing import Any

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.uses import Call, Part, Use, uses_of
from keyengine.adapters.lmcache.versions import SUPPORTED, LMCacheRelease
from keyengine.errors import ConfigError

RELEASE_ENTRY = "lmcache.release"
CONNECTOR_OPTION = "keyengine.try_lmcache"

_logger = logging.getLogger("keyengine")
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def admit(
    *parts: Part, tried: str | None, waived: Collection[str], option: str = CONNECTOR_OPTION
) -> dict[str, str]:
    """The entries that the layout needs. `tried` is the value of `option`."""
    release = LMCacheRelease.installed()
    release.check_is_named(tried, option)
    if release.is_tested:
        return {}
    require(*parts)
    is_waived = RELEASE_ENTRY in waived
    _logger.warning(
        "keyengine was not tested with LMCache %s. The calls that it makes fit, and %s",
        release.name,
        f"it shares entries with other releases, since {RELEASE_ENTRY} is waived"
        if is_waived
        else "it shares schema 2 entries only with engines on that release",
    )
    return {} if is_waived else {RELEASE_ENTRY: release.name}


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
