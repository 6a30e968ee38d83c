"""From a URL to an open store. No message quotes a text that may hold a password."""

import os
import re
from urllib.parse import unquote

from keyengine.errors import ConfigError, StoreError
from keyengine.stores.base import Store
from keyengine.stores.directory import DirectoryStore
from keyengine.stores.state import read_state

_KINDS = "a directory, redis://HOST:PORT or s3://BUCKET"
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_MISTYPED_URL = re.compile(
    r"""(?isx)
    .*://.*                                        # with a space or a quote before it
    | \s*(rediss?|valkeys?|s3|file|fs|tcp|ipc)(:|//).*  # with a slash or the colon left out
    | [^/]*:[0-9]+(/[0-9]*)?([?].*)?               # HOST:PORT
    | [^/]*:.*@.*                                  # USER:PASSWORD@HOST
    """
)


def open_store(
    url: str | os.PathLike[str], *, create: bool = False, timeout: float = 30.0
) -> Store:
    """Open a directory, `redis://` or `rediss://` for any node of Redis, or `s3://BUCKET`.

    `create` makes a missing directory. `timeout` bounds each reply of Redis or S3, in seconds.
    """
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"the store URL is of type {type(url).__name__}; give {_KINDS}")
    store = _open(os.fspath(url), create, timeout)
    try:
        read_state(store)
    except StoreError:
        store.close()
        raise
    return store


def _open(text: str, create: bool, timeout: float) -> Store:
    if not text:
        raise ConfigError(f"the store URL is empty; give {_KINDS}")
    match = _URL.fullmatch(text)
    if match is None:
        return DirectoryStore(_directory(text), create=create)
    scheme = match[1].lower()
    rest = match[2]
    if scheme == "file":
        return DirectoryStore(_directory_of_file_url(unquote(rest)), create=create)
    if scheme in ("redis", "rediss", "valkey", "valkeys"):
        from keyengine.stores.redis import RedisStore

        return RedisStore(f"{scheme.replace('valkey', 'redis')}://{rest}", timeout=timeout)
    if scheme == "s3":
        return _open_bucket(rest, timeout)
    raise ConfigError(f"no store has the scheme {scheme}://; give {_KINDS}")


def _open_bucket(rest: str, timeout: float) -> Store:
    try:
        from keyengine.stores.s3 import S3Store
    except ModuleNotFoundError as error:
        if error.name not in ("boto3", "botocore"):
            raise
        raise ConfigError("an s3:// store needs boto3; install keyengine's extra `s3`") from None
    return S3Store(f"s3://{rest}", timeout=timeout)


def _directory(text: str) -> str:
    """A directory that exists is taken at its word, whatever its name looks like."""
    if os.path.isdir(text):
        return text
    if _MISTYPED_URL.fullmatch(text):
        raise StoreError(
            f"the store looks like a server's address, but is no URL; give {_KINDS}. For a new "
            "directory of such a name, begin with ./",
            reason="store_url",
        )
    return os.path.expanduser(text)


def _directory_of_file_url(rest: str) -> str:
    if rest.startswith(("/", "./", "../")) or os.path.isdir(rest):
        return rest
    if rest.startswith("localhost/"):
        return rest.removeprefix("localhost")
    raise StoreError(
        "a file:// URL names no host; give file:///PATH, with three slashes", reason="store_url"
    )
