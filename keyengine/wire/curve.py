"""CURVE key files, in the certificate format that ZMQ's bindings share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import zmq
from zmq.auth import load_certificate
from zmq.utils import z85

from keyengine.errors import ConfigError

KeyFile: TypeAlias = str | os.PathLike[str]


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes

    def __repr__(self) -> str:
        return f"<KeyPair {self.public.decode()}>"


def write_keys(stem: KeyFile) -> tuple[Path, Path]:
    """Make STEM.key and STEM.key_secret. No file is replaced, and only its owner reads a secret."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    public_text = f'metadata\ncurve\n    public-key = "{public}"\n'
    paths = Path(f"{os.fspath(stem)}.key"), Path(f"{os.fspath(stem)}.key_secret")
    contents = (public_text, 0o644), (f'{public_text}    secret-key = "{secret}"\n', 0o600)
    made: list[Path] = []
    try:
        for path, (text, mode) in zip(paths, contents, strict=True):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                made.append(path)
                file.write(text)
    except OSError as error:
        for each in made:
            each.unlink()
        raise ConfigError(f"cannot make {str(path)!r}: {error.strerror}") from None
    return paths


def read_pair(path: KeyFile) -> KeyPair:
    public, secret = _read(path)
    if secret is None:
        raise ConfigError(f"{os.fspath(path)!r} holds no secret key; give the .key_secret file")
    if zmq.curve_public(secret) != public:
        raise ConfigError(f"the two keys in {os.fspath(path)!r} are not a pair; make new ones")
    return KeyPair(public, secret)


def read_public(path: KeyFile) -> bytes:
    return _read(path)[0]


def read_allowed(paths: Iterable[KeyFile]) -> frozenset[bytes]:
    """The public keys in some files, and in the *.key files of some folders."""
    files = [
        file
        for path in map(Path, paths)
        for file in (sorted(path.glob("*.key")) if path.is_dir() else [path])
    ]
    return frozenset(map(read_public, files))


def _read(path: KeyFile) -> tuple[bytes, bytes | None]:
    shown = repr(os.fspath(path))
    if not os.path.isfile(path):
        raise ConfigError(f"there is no key file {shown}; `keyengine keygen` makes one")
    try:
        public, secret = load_certificate(os.fspath(path))
        if all(len(z85.decode(key)) == 32 for key in (public, secret) if key is not None):
            return public, secret
    except OSError as error:
        raise ConfigError(f"cannot read the key file {shown}: {error.strerror}") from None
    except Exception:  # the parsers raise many kinds, and may quote a secret
        pass
    raise ConfigError(f"{shown} is not a CURVE key file; `keyengine keygen` makes one")
