"""Where the service may be. Lookups reveal what others have asked, so the default is private."""

import errno
import ipaddress
import os
import re
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from keyengine._util.redact import without_credentials
from keyengine.errors import ConfigError, quote

IPC = "ipc://"
_TCP = re.compile(r"tcp://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+|\*):([0-9]{1,5}|\*)")
_LONGEST_PATH = 103  # what a Unix socket's address holds on every platform


def default_endpoint() -> str:
    """A socket in a folder of this user's own, so that no other user can put one there first."""
    folder = Path(
        os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"keyengine-{os.getuid()}"
    )
    try:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        info = folder.lstat()
    except OSError as error:
        raise ConfigError(f"cannot make {str(folder)!r}: {error.strerror}") from None
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise ConfigError(
            f"{str(folder)!r} is not a folder that only this user can use; remove it, or name "
            "another endpoint"
        )
    return f"{IPC}{folder}/lookup.sock"


def check_endpoint(endpoint: str, *, has_curve: bool, insecure: bool) -> str:
    """The endpoint as ZMQ takes it, unless it is malformed or open to other hosts. No I/O."""
    if isinstance(endpoint, str) and endpoint.startswith(IPC):
        path = endpoint.removeprefix(IPC)
        if path in ("", "*") or path.startswith("@") or not path.isprintable():
            raise ConfigError(
                f"the endpoint {quote(endpoint)} names no file, and only a file has an owner; "
                "give ipc://PATH"
            )
        if len(path.encode()) > _LONGEST_PATH:
            raise ConfigError(
                f"the path of {quote(endpoint)} is past the limit of {_LONGEST_PATH} bytes for a "
                "socket; choose a shorter one"
            )
        return endpoint
    match = _TCP.fullmatch(endpoint) if isinstance(endpoint, str) else None
    if match is None or (match[2] != "*" and int(match[2]) > 65_535):
        shown = without_credentials(endpoint) if isinstance(endpoint, str) else endpoint
        raise ConfigError(f"the endpoint is {quote(shown)}; give ipc://PATH or tcp://HOST:PORT")
    host = "127.0.0.1" if match[1].lower() == "localhost" else match[1]
    if not (_is_loopback(host) or has_curve or insecure):
        raise ConfigError(
            f"{quote(endpoint)} is beyond loopback, where others could read salts and tokens and "
            "learn what is cached; use CURVE keys (see `keyengine keygen --help`), or accept that "
            "with --insecure (insecure=True)",
            reason="insecure_endpoint",
        )
    return f"tcp://{host}:{match[2]}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False  # a host's or an interface's name can stand for any address


def listen_privately(path: str) -> socket.socket:
    """A listening Unix socket that only its owner could ever connect to.

    ZMQ's own bind would follow the umask, and delete whatever file or live socket is at `path`.
    """
    listener = socket.socket(socket.AF_UNIX)
    try:
        if _is_abandoned(path):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)  # nobody can connect before listen()
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener


def _is_abandoned(path: str) -> bool:
    if not Path(path).is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED
