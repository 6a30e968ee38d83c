import json
import subprocess
import sys
from pathlib import Path

from support import free_port


class MPServer:
    """A stock server on loopback, with a directory behind its memory."""

    def __init__(self, folder, chunk_size, memory_gb=0.05):
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.port}
        store = json.dumps({"type": "fs", "base_path": str(folder)})
        self._command = [sys.executable, "-m", "lmcache.v1.multiprocess.server"]
        self._command += (
            f"--host 127.0.0.1 --port {self.port} --chunk-size {chunk_size} --no-l1-use-lazy "
            f"--l1-size-gb {memory_gb} --eviction-policy LRU --disable-observability "
            "--supported-transfer-mode engine_driven"
        ).split()
        self._command += ["--l2-adapter", store]
        self.log = self.folder.with_suffix(".log")
        self.start()

    def start(self):
        """Clients queue their first message, so there is no need to wait here."""
        with self.log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
