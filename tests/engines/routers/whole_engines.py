"""examples/router.py before two whole `vllm serve` engines on the CPU: `make test-router-cpu`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import urllib3

from engines.tutorial.deployment import write_site
from engines.tutorial.shell import Shell
from engines.vllm.bodies import PAIRS, chat
from keyengine import adapter_digest
from keyengine.adapters.vllm import PublishedConfig
from support import ROOT, quiet_ports, wait_until

BLOCK = 32
SERVE = """
serve() {
  echo 1 > version$1
  python -m vllm.entrypoints.cli.main serve HuggingFaceTB/SmolVLM-256M-Instruct \
    --host 127.0.0.1 --port $2 --dtype bfloat16 --enforce-eager --max-model-len 512 \
    --distributed-executor-backend uni --max-num-seqs 2 --max-num-batched-tokens 512 \
    --block-size 32 --kv-cache-memory-bytes 134217728 --skip-mm-profiling \
    --mm-processor-kwargs '{"do_image_splitting": false}' --limit-mm-per-prompt '{"image": 1}' \
    --enable-lora --max-lora-rank 8 --lora-modules a=a b=b \
    --enable-prompt-tokens-details --enable-scale-out \
    --scheduler-cls keyengine.adapters.vllm.scheduler.KeyedScheduler \
    --kv-events-config '{"enable_kv_cache_events": true, "endpoint": "ipc://'$PWD/events$1'"}' \
    --additional-config '{"keyengine.write_config": "'$1'.toml",
                          "keyengine.weight_version_file": "version'$1'"}' > $1.log 2>&1 &
  PIDS[$1]=$!
}
wait_for() {
  until grep -q "Application startup complete" $1.log; do
    kill -0 ${PIDS[$1]} || { tail -40 $1.log; return 1; }
    sleep 1
  done
}
"""


class Fleet(NamedTuple):
    folder: Path
    urls: list[str]

    def post(self, engine, path, body):
        reply = urllib3.request("POST", self.urls[engine] + path, json=body, timeout=300)
        assert reply.status == 200, reply.data

    def published(self, engine):
        return PublishedConfig(self.folder / f"{engine}.toml")


@pytest.fixture(scope="module")
def fleet():
    with tempfile.TemporaryDirectory() as name:  # pytest's own is too long for a socket
        folder = Path(name)
        env = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(write_site(folder / "site")), str(ROOT)]),
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        }
        shell = Shell(folder, folder, os.environ | env)
        ports = quiet_ports(2)
        try:
            shell.run(f"python '{ROOT}/examples/tutorial/make_loras.py'\n{SERVE}")
            shell.run(f"serve 0 {ports[0]}; serve 1 {ports[1]}; wait_for 0; wait_for 1")
            yield Fleet(folder, [f"http://127.0.0.1:{port}" for port in ports])
        finally:
            shell.close()


@contextmanager
def router(fleet, *flags):
    command = [ROOT / ".venvs/engines/bin/python", ROOT / "examples/router.py", *flags]
    command += ["--render", fleet.urls[0]]
    for number, url in enumerate(fleet.urls):
        events = f"ipc://{fleet.folder}/events{number}"
        command += ["--engine", url, events, fleet.folder / f"{number}.toml"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def send(body):
            """The engine, the tokens that the router expected there, and those that it had."""
            print(json.dumps(body), file=process.stdin, flush=True)
            routed = json.loads(process.stdout.readline())
            details = routed["reply"]["usage"]["prompt_tokens_details"] or {}
            expected = routed["blocks"][routed["engine"]] * BLOCK
            return routed["engine"], expected, details.get("cached_tokens", 0)

        send(chat("Are you there"))  # by its answer, the router has subscribed
        yield send


@pytest.fixture(scope="module")
def routers(fleet):
    with ExitStack() as stack:
        yield [stack.enter_context(router(fleet, *flags)) for flags in ([], ["--tokens-only"])]


@pytest.mark.parametrize("what", PAIRS)
def test_only_keys_tell_apart_what_has_the_same_tokens(fleet, routers, what):
    send, send_by_tokens = routers
    for engine, body in enumerate(PAIRS[what]):
        fleet.post(engine, "/v1/chat/completions", body)
    by_keys = [send(body) for body in PAIRS[what]]
    by_tokens = [send_by_tokens(PAIRS[what][1]) for _ in range(2)]
    print(f"\n{what}: (engine, expected, cached) by keys {by_keys}, by tokens {by_tokens}")
    whole = by_keys[0][1]
    assert by_keys == [(0, whole, whole), (1, whole, whole)] and whole >= 2 * BLOCK
    # To the control both engines seem to have it, so they take turns.
    assert {expected for _, expected, _ in by_tokens} == {whole}
    assert min(cached for _, _, cached in by_tokens) <= whole - 2 * BLOCK


def test_a_reloaded_lora_and_new_weights_are_followed(fleet, routers):
    send, _ = routers
    body = chat("Reload", model="a")
    fleet.post(0, "/v1/chat/completions", body)
    assert send(body) == (0, 2 * BLOCK, 2 * BLOCK)

    other = shutil.copytree(fleet.folder / "b", fleet.folder / "c")
    load = {"lora_name": "a", "lora_path": str(other), "load_inplace": True}
    fleet.post(0, "/v1/load_lora_adapter", load)
    assert fleet.published(0).lora("a").digest == adapter_digest(other)
    engine, *tokens = send(body)
    assert tokens == [0, 0] and send(body) == (engine, 2 * BLOCK, 2 * BLOCK)

    (fleet.folder / f"version{engine}").write_text("2")
    wait_until(lambda: '"2"' in (fleet.folder / f"{engine}.toml").read_text(), "the new version")
    assert send(body)[1:] == (0, 0)
