import pytest
from sglang.srt.plugins.hook_registry import HookRegistry

from engines.sglang.server import Server, replace_cuda
from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.sglang import plugin, register
from support import write_config


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    register()
    HookRegistry.apply_hooks()
    return tmp_path_factory.mktemp("model")


@pytest.fixture
def start(model_folder, tmp_path, monkeypatch):
    """Starts a server on the test's storage, after stopping the one before."""
    replace_cuda(monkeypatch)
    monkeypatch.setenv(
        "KEYENGINE_CONFIG", str(write_config(tmp_path / "ke.toml", {"revision": "1"}))
    )
    running = []

    def start(**options):
        while running:
            running.pop().stop()
        monkeypatch.setattr(plugin, "_loras", LoRAWatch())
        running.append(Server(model_folder, tmp_path / "kv", **options))
        return running[0]

    yield start
    for server in running:
        server.stop()
