"""What tests of every kind share. It imports nothing that an engine's environment lacks."""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tomli_w

from keyengine import KeyEngine

ROOT = Path(__file__).resolve().parent.parent
BASE = {"model": "org/vlm", "kv_dtype": "bfloat16"}


def make_engine(**settings):
    plugins = settings.pop("plugins", ())
    return KeyEngine.from_config(BASE | settings, plugins=plugins)


def shared_chunks(left, right):
    """How many leading keys match. Past them, no key of one may be a key of the other."""
    count = 0
    while count < min(len(left), len(right)) and left[count] == right[count]:
        count += 1
    assert not {key.digest for key in left[count:]} & {key.digest for key in right[count:]}
    return count


def command(*arguments):
    # -P keeps the checkout off the path, so that an installed wheel is what runs.
    return [sys.executable, "-P", "-m", "keyengine", *map(str, arguments)]


def run_cli(*arguments, status=0, stdin="", env=None, cwd=None):
    """Run the real command, and check its exit status and that it shows no traceback."""
    done = subprocess.run(
        command(*arguments),
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=300,
    )
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr + done.stdout[-2000:]
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_log(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_config(path, settings):
    path.write_text(tomli_w.dumps(_without_none(settings)), encoding="utf-8")
    return path


def _without_none(value):
    if not isinstance(value, dict):
        return value
    return {name: _without_none(item) for name, item in value.items() if item is not None}


def skip_unless(available, reason):
    """In CI everything is installed, so there a skip is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def quiet_ports(count):
    """Free ones below the range for outgoing connections, which could take one in a slow start."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("no free port")


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)


class RedisServer:
    """A real redis-server on loopback, which can be killed and started again on its port."""

    def __init__(self, folder, *options):
        skip_unless(shutil.which("redis-server"), "redis-server is not installed")
        import redis

        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port)
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", str(folder), "--save", "", *options]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "redis-server")

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def flush(self):
        self.client.flushall()


class RedisCluster:
    """Three real primaries on loopback."""

    def __init__(self, folder):
        import redis

        self.nodes, buses = [], [free_port() for _ in range(3)]
        for index, bus in enumerate(buses):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            self.nodes.append(RedisServer(folder / str(index), *options))
        first, bounds = self.nodes[0], [0, 5461, 10922, 16384]
        for index, node in enumerate(self.nodes):
            send = node.client.execute_command
            send("CLUSTER", "ADDSLOTSRANGE", bounds[index], bounds[index + 1] - 1)
            send("CLUSTER", "MEET", "127.0.0.1", first.port, buses[0])
        wait_until(lambda: all(map(self._is_ready, self.nodes)), "the cluster to form")
        self.url = first.url
        self.client = redis.RedisCluster("127.0.0.1", first.port)

    @staticmethod
    def _is_ready(node):
        return node.client.cluster("INFO")["cluster_state"] == "ok"

    def kill(self):
        for node in self.nodes:
            node.kill()

    def flush(self):
        for node in self.nodes:
            node.flush()
