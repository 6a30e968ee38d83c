"""vLLM's real render server, on loopback, with its request logging turned up."""

import os
import socket
import subprocess
import sys

import pytest

from engines.vllm.builders import VLM
from support import wait_until

# Its own CPU platform needs a CPU build of vLLM, and rendering needs no device at all.
_PROGRAM = """
import runpy, vllm.platforms
vllm.platforms.current_platform.device_type = "cpu"
runpy.run_module("vllm.entrypoints.launchers.render.entry", run_name="__main__")
"""


class RenderServer:
    def __init__(self, model, log, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        where = ["--host", "127.0.0.1", "--port", str(self.port)]
        command = [sys.executable, "-c", _PROGRAM, "--model", model, *where, *flags]
        quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "DO_NOT_TRACK": "1"}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--enable-log-requests"],
                stdout=output,
                stderr=output,
                env=os.environ | quiet | {"VLLM_LOGGING_LEVEL": "DEBUG"},
            )

    def wait(self):
        wait_until(self._has_started, "the render server", 300)

    def _has_started(self):
        text = self.log.read_text()
        assert self._process.poll() is None, text[-3000:]
        return "Application startup complete" in text

    def stop(self):
        self._process.kill()
        self._process.wait()


_FLAGS = (
    *("--mm-processor-kwargs", '{"do_image_splitting": false}'),
    *("--trust-request-chat-template", "--trust-request-mm-kwargs", "--enable-prompt-embeds"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
)
_started = []


@pytest.fixture(scope="session")
def render(request, tmp_path_factory):
    # pytest makes a fixture anew for each module that imports it, and the server is slow to start.
    if not _started:
        _started.append(RenderServer(VLM, tmp_path_factory.mktemp("render") / "log", *_FLAGS))
        request.config.add_cleanup(_started[0].stop)
    _started[0].wait()
    return _started[0]
