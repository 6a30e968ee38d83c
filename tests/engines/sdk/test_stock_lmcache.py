"""Carrier tokens through LMCache's own SDK and TensorRT-LLM scheduler, to a stock MP server."""

import contextlib
import hashlib
import importlib
import itertools
import json
import os
import subprocess
import sys
import types
from types import SimpleNamespace

import pytest
import requests
import torch
import zmq
from lmcache.sdk import kvcache
from lmcache.v1.multiprocess.transfer_context.worker_transfer import create_transfer_context
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from adapters.builders import sdk_request, trtllm_request
from keyengine import IdentityError, LoRA, Media, Request
from keyengine.adapters import sdk, trtllm
from support import (
    BASE,
    free_port,
    json_lines,
    make_engine,
    run_cli,
    wait_until,
    write_config,
    write_log,
)

CHUNK, LAYERS, HEADS, HEAD_SIZE, PAD = 8, 2, 2, 8, 99
SETTINGS = {"chunk_size": CHUNK, "target": "lmcache-mp", "placeholder_token_ids": [PAD]}
ENGINE = make_engine(**SETTINGS)
RED, BLUE = (hashlib.sha256(name).hexdigest() for name in (b"red", b"blue"))


class Server:
    """`lmcache.v1.multiprocess.http_server` on loopback, with one worker's KV layout registered."""

    def __init__(self, folder):
        self.store = folder / "l2"
        self.store.mkdir()
        port, http_port = free_port(), free_port()
        self.url, self.http_url = f"tcp://127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
        self._command = [
            *(sys.executable, "-m", "lmcache.v1.multiprocess.http_server"),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--http-host", "127.0.0.1", "--http-port", str(http_port)),
            *("--chunk-size", str(CHUNK), "--l1-size-gb", "0.05", "--no-l1-use-lazy"),
            *("--eviction-policy", "LRU", "--supported-transfer-mode", "auto"),
            *("--disable-observability", "--l2-adapter"),
            json.dumps({"type": "fs", "base_path": str(self.store)}),
        ]

    def start(self):
        self._stack = stack = contextlib.ExitStack()
        # Without the variable the server looks for no coordinator.
        env = {k: v for k, v in os.environ.items() if not k.startswith("LMCACHE_COORDINATOR")}
        process = subprocess.Popen(self._command, env=env)
        stack.callback(process.wait, 60)
        stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or self._answers(), "the server", 180)
        client = RequestClientFactory.create(self.url, context=zmq.Context.instance())
        stack.callback(client.close)
        # The SDK takes the layout from an engine's worker, so one registers as vLLM's does.
        shape = (2, 4, HEADS, CHUNK, HEAD_SIZE)
        self._pools = {f"{n}": torch.zeros(shape, dtype=torch.bfloat16) for n in range(LAYERS)}
        worker = create_transfer_context(
            self._pools, instance_id=1, req_client=client, mode="lmcache_driven"
        )
        worker.register(self._pools, sdk.model_name(ENGINE), 1, 1, 60, {"kv_layout": "HND"})
        self.context = kvcache.connect(self.url, self.http_url, sdk.model_name(ENGINE))
        stack.callback(self.context.close)

    def _answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.http_url}/status", timeout=10).ok

    def stop(self):
        self._stack.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lmcache"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def prompt(request):
    """Builds requests whose tokens no other test has, since all share one server."""
    own = hashlib.sha256(request.node.name.encode()).digest()[:10]
    tokens = [*(100 + byte for byte in own), *[PAD] * 12, *range(13)]
    return lambda image=RED, **identity: Request(tokens, [Media(image, 10, 12)], **identity)


def true_kv(request):
    """Stands for the model: each position's KV follows from all that the model has seen by then."""
    state, rows = hashlib.sha256(repr((request.lora, request.cache_salt)).encode()), []
    for at, token in enumerate(request.tokens):
        state.update(repr((token, [m.identifier for m in request.mm if m.offset <= at])).encode())
        rows.append(list(state.digest()[: HEADS * HEAD_SIZE]))
    return torch.tensor(rows, dtype=torch.bfloat16).expand(2, LAYERS, -1, -1)


def safe(request):
    address = sdk.address(ENGINE, sdk_request(request))
    return address.tokens, address.cache_salt


def plain(request):
    return request.tokens.tolist(), request.cache_salt or ""


def serve(server, request, address=safe):
    """Retrieve, check the KV, and store. Gives the tokens that hit."""
    (tokens, salt), kv = address(request), true_kv(request)
    found = server.context.retrieve(tokens, salt)
    hit = 0 if found is None else found.shape[2]
    assert found is None or torch.equal(found, kv[:, :, :hit]), "the KV is another request's"
    assert server.context.store(kv[:, :, : len(tokens)], tokens, salt)
    return hit


def test_another_image_misses_and_the_same_one_hits(server, prompt):
    assert [serve(server, prompt(image)) for image in (RED, BLUE, RED, BLUE)] == [0, 8, 32, 32]


def test_adapters_salts_and_tags_do_not_share(server, prompt):
    identities = [{}, {"lora": LoRA("a", "1")}, {"lora": LoRA("a", "2")}, {"tags": {"t": "a"}}]
    identities += [{"cache_salt": salt} for salt in ("a", "b", "with/@" * 40)]
    for expected in (0, 32):
        assert {serve(server, prompt(**identity)) for identity in identities} == {expected}


@pytest.mark.parametrize("other", [{"image": BLUE}, {"lora": "sql"}])
def test_with_the_prompts_own_tokens_the_detector_fires(server, prompt, other):
    assert [serve(server, prompt(), plain) for _ in range(2)] == [0, 32]
    with pytest.raises(AssertionError, match="another request's"):
        serve(server, prompt(**other), plain)


def test_a_caller_that_leaves_the_media_out_is_caught(prompt, tmp_path):
    tokens = prompt().tokens.tolist()
    with pytest.raises(IdentityError, match="outside every media span"):
        sdk.address(ENGINE, tokens)
    config = write_config(tmp_path / "ke.toml", BASE | SETTINGS)
    log = write_log(tmp_path / "log.jsonl", [{"tokens": tokens}])
    answer = run_cli("lookup", log, "--config", config, "--store", tmp_path, "--json", status=1)
    assert "outside every media span" in answer.stdout


def test_lookup_sees_what_was_written_and_a_restart_keeps_it(server, prompt, tmp_path):
    written = [prompt(), prompt(cache_salt="acme", lora="sql")]
    for request in written:
        serve(server, request)
    asked = [*written, prompt(BLUE), prompt(cache_salt="zenith")]
    config = write_config(tmp_path / "ke.toml", BASE | SETTINGS)
    log = write_log(tmp_path / "log.jsonl", map(sdk_request, asked))

    def looked_up():
        answer = run_cli("lookup", log, "--config", config, "--store", server.store, "--json")
        return [line["hit_tokens"] for line in json_lines(answer.stdout)]

    wait_until(lambda: looked_up() == [32, 32, 8, 0], "the server to write its files")
    server.stop()
    server.start()
    assert [serve(server, request) for request in asked] == [32, 32, 8, 0]


@pytest.fixture
def stock_scheduler(monkeypatch):
    """LMCache's TensorRT-LLM scheduler. Only the names that it imports from there are stand-ins."""

    class Connector:
        def __init__(self, llm_args):
            self._llm_args = llm_args

    connectors = dict.fromkeys(("KvCacheConnectorScheduler", "KvCacheConnectorWorker"), Connector)
    for name, members in {
        "": {"mpi_rank": lambda: 0},
        "._torch.pyexecutor.connectors.kv_cache_connector": connectors
        | {"SchedulerOutput": object},
        ".bindings.internal.batch_manager": {"LlmRequest": object},
        ".llmapi.llm_args": {"TorchLlmArgs": object},
    }.items():
        module = types.ModuleType(f"tensorrt_llm{name}")
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    adapter = importlib.import_module("lmcache.integration.tensorrt_llm.tensorrt_mp_adapter")
    return adapter.LMCacheMPKvConnectorScheduler


def test_the_tensorrt_llm_scheduler_tells_images_apart_by_carrier_tokens(
    server, prompt, stock_scheduler
):
    llm_args = SimpleNamespace(
        model=sdk.model_name(ENGINE),
        kv_cache_config=SimpleNamespace(tokens_per_block=CHUNK),
        kv_connector_config=SimpleNamespace(server_url=server.url),
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
    )
    scheduler, carriers = stock_scheduler(llm_args), trtllm.CarrierRequests(ENGINE)
    # Its worker needs CUDA, so the SDK stores in its place.
    serve(server, prompt(), safe)
    serve(server, prompt(), plain)
    asked = [prompt(), prompt(BLUE), prompt(cache_salt="acme"), prompt(lora="sql")]
    client, numbers = scheduler._req_client, itertools.count()
    ask_once = client.query_prefetch_status

    def ask_until_done(request_id):
        """The scheduler asks once, and takes a lookup that is still running for a miss."""
        replies = []

        def is_done():
            replies.append(ask_once(request_id))
            return replies[-1].result(30) is not None

        wait_until(is_done, "the lookup")
        return replies[-1]

    client.query_prefetch_status = ask_until_done

    def matched(wrap):
        hits = []
        for request in asked:
            built = trtllm_request(request)[0]
            built.request_id = next(numbers)
            hits.append(scheduler.get_num_new_matched_tokens(wrap(built), 0)[0])
            scheduler.request_finished(built, [])
        return hits

    try:
        assert matched(carriers.wrap) == [32, 8, 0, 0]
        assert matched(lambda request: request) == [32, 32, 32, 32]
    finally:
        client.close()
    assert carriers.bypasses == {"adapter_unknown": 1}
