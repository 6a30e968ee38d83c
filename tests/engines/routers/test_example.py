# ruff: noqa: F401, F811 (fixtures are imported by name)
"""examples/router.py before two of vLLM's real schedulers and publishers, and its render server."""

import json
import runpy
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import msgspec
import pytest
from vllm.config import KVEventsConfig, LoRAConfig

from engines.lmcache.rig import BLOCK, prompt
from engines.vllm.bodies import PAIRS, chat
from engines.vllm.builders import lora_request, write_adapter
from engines.vllm.front_end import FrontEnd
from engines.vllm.keyed.harness import keyed
from engines.vllm.render_server import render
from support import ROOT, json_lines, wait_until

EXAMPLE = ROOT / "examples/router.py"
ROUTERS = runpy.run_path(str(EXAMPLE))


class Served:
    """The rig's engine behind vLLM's chat front end, at a URL."""

    def __init__(self, folder, loras):
        folder.mkdir()
        self.version = folder / "version"
        self.version.write_text("1")
        self.events = f"ipc://{folder}/events"
        config = str(folder / "blocks.toml")
        options = {
            "keyengine.write_config": config,
            "keyengine.weight_version_file": str(self.version),
        }
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=self.events)
        parts = {"kv_events_config": events, "lora_config": LoRAConfig()}
        self.engine = keyed(options=options, parts=parts, blocks=64)
        self._front_end = FrontEnd(self.engine.config, *loras)
        for lora in loras:  # with no core to report its load, a request makes it known
            self.engine.run(prompt(5), lora=lora)
        self._http = HTTPServer(("127.0.0.1", 0), self._handler())
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self.place = (f"http://127.0.0.1:{self._http.server_port}", self.events, config)

    def _handler(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        return Handler

    def answer(self, body):
        built = self._front_end.request(body)
        self.engine.scheduler.add_request(built)
        self.engine.drain()
        return {"cached": self.engine.result(built).hit, "tokens": built.num_prompt_tokens}

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self.engine.scheduler.shutdown()


@pytest.fixture(scope="module")
def fleet():
    # pytest's own folder is too long for a socket.
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        loras = [lora_request(each, write_adapter(folder / each, each)) for each in "ab"]
        yield [stack.enter_context(closing(Served(folder / each, loras))) for each in "01"]


def catch_up(router, fleet):
    """Returns once the router has every event so far. They come in order."""
    for number, served in enumerate(fleet):
        probes = []

        def has_a_later_block(number=number, served=served, probes=probes):
            probe = prompt(BLOCK + 1)
            served.engine.run(probe)
            probes.append(json.dumps({"token_ids": probe.tokens.tolist()}))
            engine = router.engines[number]
            engine.events.poll(200)
            router.read_events(number, engine)
            hashes = (router.hashes_of_request(engine.published, each, {}) for each in probes)
            return any(router.tree.find_matches(each).scores for each in hashes)

        wait_until(has_a_later_block, "the engine's events")


@pytest.fixture
def connect(render, fleet):
    with ExitStack() as stack:

        def connect(kind="Router"):
            """Gives the router, and a `send` that waits for the events."""
            for served in fleet:
                assert served.engine.scheduler.reset_prefix_cache()
            router = ROUTERS[kind](render.url, [served.place for served in fleet])
            stack.callback(router.close)
            catch_up(router, fleet)  # a subscription takes a moment

            def send(body):
                catch_up(router, fleet)
                return router.send(body)

            return router, send

        yield connect


@pytest.mark.parametrize("what", PAIRS)
def test_it_tells_apart_what_has_the_same_tokens(connect, fleet, what):
    _, send = connect()
    for served, body in zip(fleet, PAIRS[what], strict=True):
        served.answer(body)
    for holder in (1, 1, 0, 0):
        routed = send(PAIRS[what][holder])
        whole = (routed["reply"]["tokens"] - 1) // BLOCK
        assert (routed["engine"], routed["reply"]["cached"]) == (holder, whole * BLOCK)
        assert routed["blocks"][holder] >= whole > routed["blocks"][1 - holder]


@pytest.mark.parametrize("what", PAIRS)
def test_the_control_that_hashes_tokens_alone_does_not(connect, fleet, what):
    _, send = connect("TokensOnlyRouter")
    for served, body in zip(fleet, PAIRS[what], strict=True):
        served.answer(body)
    routed = send(PAIRS[what][1])
    assert routed["engine"] == 0 and routed["blocks"][0] == routed["blocks"][1]
    assert routed["reply"]["cached"] < (routed["blocks"][0] - 3) * BLOCK


def test_it_follows_evictions_resets_and_new_weights(connect, fleet):
    router, send = connect()
    first = fleet[0]
    body = chat("Ferries")

    def update_weights():
        first.version.write_text("2")

    changes = [lambda: first.engine.run(prompt(1000)), first.engine.scheduler.reset_prefix_cache]
    for change in (*changes, update_weights):
        first.answer(body)
        catch_up(router, fleet)
        assert router.blocks_held(body)[0] >= 4
        change()
        catch_up(router, fleet)
        assert router.blocks_held(body) == [0, 0]
    assert first.answer(body)["cached"] == 0
    assert send(body)["reply"]["cached"] >= 4 * BLOCK


def test_the_command_spreads_new_prompts_and_serves_what_it_cannot_key(render, fleet):
    bodies = [chat("x", cache_salt="one"), chat("x", vllm_xargs={"steering": 1})]
    flags = [part for served in fleet for part in ("--engine", *served.place)]
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--render", render.url, *flags],
        input="\n".join(map(json.dumps, bodies)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert [line["engine"] for line in json_lines(done.stdout)] == [0, 1], done.stderr
    assert "no keys for engine 0" in done.stderr and "steering" in done.stderr


@pytest.mark.parametrize("as_integers", ["1", "0"])
def test_keys_list_their_digests_as_vllm_s_events_do(connect, fleet, monkeypatch, as_integers):
    router, _ = connect()
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", as_integers)
    request = prompt(40, ("cat", 30), 40, cache_salt="acme")
    fleet[0].engine.run(request)
    keys = router.engines[0].published.engine().keys(request)
    stored = []
    while not stored or stored[-1].get("token_ids", [])[:1] != [request.tokens[0]]:
        assert router.engines[0].events.poll(30_000)
        stored += msgspec.msgpack.decode(router.engines[0].events.recv_multipart()[-1])[1]
    expected = keys.event_hashes() if as_integers == "1" else keys.digest_list()
    assert stored[-1]["block_hashes"] == expected and len(expected) == 6
