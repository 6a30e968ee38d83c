"""Runs a key function in a fresh interpreter with another hash seed."""

import importlib.util
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keyengine.errors import ConfigError, KeyEngineError
from keyengine.request import Request

KeysOf = Callable[[Request], Sequence[object] | None]
_SECONDS_ALLOWED = 600
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:];"
    "from keyengine.testing.other_process import _serve; _serve(sys.argv[1])"
)


def keys_or_none(keys_of: KeysOf, request: Request) -> list[str] | None:
    """The keys as text, or None if the request bypasses the cache."""
    try:
        keys = keys_of(request)
    except KeyEngineError:
        return None
    return [str(key) for key in keys or ()] or None


def keys_elsewhere(keys_of: KeysOf, requests: Sequence[Request]) -> list[list[str] | None]:
    try:
        job = pickle.dumps((keys_of, requests))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"what is under test cannot be sent to another process ({error}); pass a function or "
            "an instance of a class that is defined at the top of a module"
        ) from error
    files = {name: vars(module).get("__file__") for name, module in _modules()}
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")  # not a pipe: engines print to standard output
        exchange.write_bytes(pickle.dumps((files, job)))
        done = subprocess.run(
            [sys.executable, "-c", _BOOT, exchange, *sys.path],
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
            timeout=_SECONDS_ALLOWED,
        )
        if done.returncode:
            raise ConfigError(f"the key function failed in another process:\n{done.stderr[-2000:]}")
        answers: list[list[str] | None] = pickle.loads(exchange.read_bytes())
    return answers


def _modules() -> list[tuple[str, Any]]:
    return [(name, m) for name, m in list(sys.modules.items()) if type(m) is type(sys)]


class _ByPath(pickle.Unpickler):
    """pytest imports test modules in ways that a plain interpreter cannot repeat by name."""

    files: dict[str, str | None]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            alias = f"_by_path_{module.replace('.', '_')}"
            if alias not in sys.modules:
                spec = importlib.util.spec_from_file_location(alias, self.files.get(module))
                if spec is None or spec.loader is None:
                    raise
                sys.modules[alias] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[alias])
            return super().find_class(alias, name)


def _serve(path: str) -> None:
    files, job = pickle.loads(Path(path).read_bytes())
    unpickler = _ByPath(io.BytesIO(job))
    unpickler.files = files
    keys_of, requests = unpickler.load()
    # In the other order, so that keys which depend on earlier calls differ too.
    answers = [keys_or_none(keys_of, request) for request in reversed(requests)]
    Path(path).write_bytes(pickle.dumps(answers[::-1]))
