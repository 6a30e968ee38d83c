# ruff: noqa: F401, F811 (fixtures are imported by name)
"""convert against a real render server, beside a stock fleet that serves the same bodies.

The fleet is vLLM's own chat front end, input processor and scheduler, with LMCache's own connector.
"""

import json
import logging
import shutil

import pytest

from engines.vllm.builders import RELEASE, lora_request, write_adapter

if RELEASE < (0, 35):
    pytest.skip("the render server is started as vLLM 0.35 lays it out", allow_module_level=True)

from vllm.config import LoRAConfig
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.logger import _DATE_FORMAT, _FORMAT
from vllm.logging_utils import NewLineFormatter

from engines.lmcache.fixtures import folder, mp_server, path, start
from engines.vllm.bodies import chat, image
from engines.vllm.front_end import FrontEnd
from engines.vllm.render_server import render
from keyengine.adapters.vllm import to_request
from keyengine.stores import open_store
from logs.kit import read
from support import run_cli, wait_until, write_log

BODIES = [
    chat("Plain"),
    chat("Pictures", image("red"), image("blue")),
    chat("Salted", cache_salt="acme"),
    chat("Tagged", kv_transfer_params={"lmcache.tag.team": "a"}),
    chat("Tuned", image("green"), model="sql"),
    chat("Contested", model="sql"),
    chat("Contested"),
]


@pytest.fixture
def lora(tmp_path):
    return lora_request("sql", write_adapter(tmp_path / "sql", "weights"))


def engine_requests(config, bodies, lora):
    return list(map(FrontEnd(config, lora).request, bodies))


def converted(*arguments, status=0):
    return read(run_cli("convert", *arguments, status=status).stdout)


def stock_fleet(start):
    return start(stock=True, parts={"lora_config": LoRAConfig()})


def test_a_batch_file_addresses_what_stock_lmcache_stored(
    render, start, path, folder, lora, tmp_path
):
    def legacy_names():
        with open_store(folder) as store:
            return {name.scope.spell(name.hash) for _, name in store.scan() if name}

    before = legacy_names() if folder.exists() else set()
    stock = stock_fleet(start)
    served = engine_requests(stock.config, BODIES, lora)
    for request in served:
        stock.scheduler.add_request(request)
        stock.drain()
    stock.flush()
    batch = [
        {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
        for number, body in enumerate(BODIES)
    ]
    flags = ("--render", render.url, "--lora", f"sql={lora.lora_path}")
    log = tmp_path / "requests.jsonl"
    log.write_text(run_cli("convert", write_log(tmp_path / "batch", batch), *flags).stdout)
    requests = [entry.request for entry in read(log.read_text())]
    assert requests == [to_request(each).replace(tokens=each.prompt_token_ids) for each in served]

    config = tmp_path / "keyengine.toml"
    keys = start({"keyengine.write_config": config}).connector.adapter.engine
    addressed = {name for request in requests for name in keys.legacy_keys(request)}
    wait_until(lambda: legacy_names() >= addressed, "stock LMCache's entries")
    assert legacy_names() - before == addressed and len(addressed) > 15
    audit = run_cli("audit", log, "--config", config, "--deployed", 1, "--json", status=1)
    assert json.loads(audit.stdout)["schemas"][1]["causes"] == {"lora": 2}

    if path == "inprocess":  # the MP server's store is shared with other tests
        run_cli(
            "migrate", "apply", "--config", config, "--store", folder, "--log", log, "--trust-log"
        )
        with open_store(folder) as store:
            found = [store.contains(keys.stored_names(keys.keys(each))) for each in requests]
        assert all(map(all, found[:-2])) and not any(map(any, found[-2:]))


@pytest.mark.parametrize("path", ["inprocess"])
def test_vllm_s_own_log(render, start, lora, tmp_path):
    logger = logging.getLogger(RequestLogger.__module__)
    handler = logging.FileHandler(tmp_path / "vllm.log")
    handler.addFilter(lambda record: setattr(record, "vllm_process_name", "APIServer") or True)
    handler.setFormatter(NewLineFormatter(_FORMAT, _DATE_FORMAT))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        served = engine_requests(stock_fleet(start).config, BODIES, lora)
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
        handler.close()
    expected = [to_request(each) for each in served]
    flags = (tmp_path / "vllm.log", "--lora", f"sql={lora.lora_path}")
    assert [entry.request for entry in converted(*flags, "--render", render.url)] == expected
    unrendered = [entry.known for entry in converted(*flags, status=1)]
    assert unrendered == [None if each.mm else each for each in expected]


def test_completions_and_bodies_that_the_server_refuses(render, tmp_path):
    bodies = [
        {"model": "sql", "prompt": ["One", "Two"], "cache_salt": "acme"},
        {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2},
        chat("Named", image("red") | {"uuid": "cat"}),
        chat("Long", max_tokens=10**6),
        chat("Steered", vllm_xargs={"steering": 1}),
    ]
    entries = converted(write_log(tmp_path / "bodies", bodies), "--render", render.url, status=1)
    one, two, cut, named, long, steered = entries
    assert one.request.tokens != two.request.tokens
    assert (two.request.lora.name, two.request.cache_salt) == ("sql", "acme")
    assert len(cut.request.tokens) == 2 and named.request.mm[0].identifier == "uuid:cat"
    assert "answered 400" in long.unknown_writer and "steering" in steered.unknown_writer

    # The server's whole output, from its first line of start-up, shows the same bodies.
    output = shutil.copy(render.log, tmp_path)
    again = [entry.known for entry in converted(output, "--render", render.url, status=1)]
    assert cut.request in again[-6:] and named.request in again[-6:]
    assert again.count(None) == 2
