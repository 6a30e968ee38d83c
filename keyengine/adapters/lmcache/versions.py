"""LMCache moves its modules and changes its wire between patch releases, so one is supported."""

import re
from importlib import metadata

from keyengine.errors import ConfigError

SUPPORTED = "0.5.7"


def check_lmcache() -> None:
    try:
        found = metadata.version("lmcache")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or not re.fullmatch(rf"{re.escape(SUPPORTED)}(\.post[0-9]+)?(\+.+)?", found):
        state = "is not installed" if found is None else f"{found} is not supported"
        raise ConfigError(
            f"LMCache {state}; install it with pip install 'lmcache=={SUPPORTED}.*'",
            reason="lmcache_version",
        )
