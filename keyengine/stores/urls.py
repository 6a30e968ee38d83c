import os
import re
from urllib.parse import unquote

from keyengine.errors import ConfigError, StoreError
from keyengine.stores.base import Store
from keyengine.stores.directory import DirectoryStore
from keyengine.stores.state import read_state

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def open_store(
    url: str | os.PathLike[str], *, create: bool = False, timeout: float = 30.0
) -> Store:
    """Open a directory, or `redis://` or `rediss://` for any node of a server or a cluster.

    `create` makes a missing directory. `timeout` bounds each Redis reply, in seconds.
    """
    text = os.fspath(url)
    match = _URL.fullmatch(text)
    scheme = match[1].lower() if match else None
    store: Store
    if not text:
        raise ConfigError("the store URL is empty; give a directory or redis://HOST:PORT")
    if match is None:
        store = DirectoryStore(text, create=create)
    elif scheme == "file":
        store = DirectoryStore(unquote(match[2]), create=create)
    elif scheme in ("redis", "rediss", "valkey", "valkeys"):
        from keyengine.stores.redis import RedisStore

        store = RedisStore(f"{scheme.replace('valkey', 'redis')}://{match[2]}", timeout=timeout)
    else:
        raise ConfigError(f"no store has the scheme {scheme}://; give a directory or redis://")
    try:
        read_state(store)
    except StoreError:
        store.close()
        raise
    return store
