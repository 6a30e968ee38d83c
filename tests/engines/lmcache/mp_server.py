import json
import socket
import subprocess
import sys
from pathlib import Path

from support import quiet_ports, wait_until


class MPServer:
    """A stock server on loopback, with a directory behind its memory.

    `eviction` is that directory's. With `has_http`, its HTTP API is at `http_url`.
    """

    def __init__(
        self,
        folder,
        chunk_size,
        memory_gb=0.05,
        transfer_mode="engine_driven",
        flags=(),
        *,
        eviction=None,
        has_http=False,
        env=None,
    ):
        self.folder = Path(folder)
        self.port, http_port = quiet_ports(2)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.port}
        self._env = env
        evicts = {"eviction": eviction} if eviction else {}
        store = json.dumps({"type": "fs", "base_path": str(folder)} | evicts)
        self._command = [sys.executable, "-m", "lmcache.v1.multiprocess.server"]
        self._last_port = self.port  # of those that it opens
        if has_http:
            self._last_port = http_port
            self.http_url = f"http://127.0.0.1:{self._last_port}"
            self._command[-1] = "lmcache.v1.multiprocess.http_server"
            self._command += ["--http-host", "127.0.0.1", "--http-port", str(self._last_port)]
        self._command += (
            f"--host 127.0.0.1 --port {self.port} --chunk-size {chunk_size} --no-l1-use-lazy "
            f"--l1-size-gb {memory_gb} --eviction-policy LRU --disable-observability "
            f"--supported-transfer-mode {transfer_mode}"
        ).split()
        self._command += ["--l2-adapter", store, *flags]
        self.log = self.folder.with_suffix(".log")
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)
        wait_until(self._listens, "the MP server", 180)

    def _listens(self):
        assert self._process.poll() is None, self.log.read_text()[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._last_port)) == 0

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
