# ruff: noqa: F401, F811 (fixtures are imported by name)
"""A real render server's replies, beside what vLLM's own front end gives its scheduler."""

import base64
import functools
import io
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import urllib3
from vllm.config import LoRAConfig

from engines.lmcache.rig import engine_config
from engines.vllm.bodies import AFTER, STORY, chat, image
from engines.vllm.builders import lora_request, write_adapter
from engines.vllm.front_end import FrontEnd
from engines.vllm.render_server import render
from keyengine import IdentityError, RequestError
from keyengine.adapters.vllm import PublishedConfig, VLLMAdapter, from_render


def embeddings(value):
    content = io.BytesIO()
    torch.save(torch.full((20, 576), value, dtype=torch.bfloat16), content)
    return base64.b64encode(content.getvalue()).decode()


def embedded(value):
    return {"type": "prompt_embeds", "data": embeddings(value)}


def with_tool(name):
    """SmolVLM's own template leaves tools out."""
    template = "{{ tools | tojson }}{{ messages | tojson }}"
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}}]
    return chat("A", tools=tools, tool_choice="required", chat_template=template)


RED, BLUE = image("red"), image("blue")
BODIES = {
    "text": chat("A"),
    "a tool": with_tool("weather"),
    "another tool": with_tool("clock"),
    "two images": chat("A", RED, BLUE),
    "the same, swapped": chat("A", BLUE, RED),
    "processor options": chat("A", RED, BLUE, mm_processor_kwargs={"do_normalize": False}),
    "a LoRA": chat("A", model="sql"),
    "a tower's LoRA": chat("A", RED, BLUE, model="sql"),
    "a salt": chat("A", cache_salt="acme"),
    "a tag": chat("A", kv_transfer_params={"lmcache.tag.team": "a", "lmcache.skip_save": True}),
    "a salted uuid": chat("A", RED | {"uuid": "cat"}, cache_salt="acme"),
    "embeddings and an image": chat("A", RED, embedded(1), AFTER),
    "other embeddings": chat("A", RED, embedded(2), AFTER),
    "truncated": chat("A", truncate_prompt_tokens=40),
    "a completion": {"prompt": STORY, "cache_salt": "acme"},
}


@pytest.fixture(scope="module")
def site(render, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    lora = lora_request("sql", write_adapter(folder / "sql", "weights"))
    options = {"keyengine.write_config": str(folder / "resolved.toml")}
    parts = {"lora_config": LoRAConfig(enable_tower_connector_lora=True)}
    config = engine_config("mp", options, parts=parts, enable_prompt_embeds=True)
    front_end = FrontEnd(config, lora)

    def reply(body):
        path = "chat/completions" if "messages" in body else "completions"
        sent = body | {"model": None, "mm_payload": "none"}
        return urllib3.request("POST", f"{render.url}/v1/{path}/render", json=sent, timeout=60).data

    with closing(VLLMAdapter(config, chunk_size=16)) as adapter:

        @functools.cache
        def connector_s_keys(case):
            [keys] = adapter.track(front_end.request(BODIES[case])).start().reads
            return keys

        yield SimpleNamespace(
            reply=reply,
            front_end=front_end,
            adapter=adapter,
            keys=connector_s_keys,
            published=PublishedConfig(folder / "resolved.toml"),
        )


@pytest.mark.parametrize("case", BODIES)
def test_a_reply_gives_the_connector_s_own_keys(site, case):
    expected = site.keys(case)
    body = BODIES[case]
    reply = site.reply(body)
    request = from_render(reply, lora=site.published.lora(body.get("model")))
    assert list(site.published.engine().keys(request)) == list(expected) and len(expected) >= 2
    assert site.published.request(reply, body) == request


def test_the_cases_have_different_keys(site):
    assert len({site.keys(case).digest_list()[-1] for case in BODIES}) == len(BODIES)
    [of_tower, _] = site.front_end.request(BODIES["a tower's LoRA"]).mm_features
    assert of_tower.identifier != of_tower.mm_hash


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (chat("A", RED | {"uuid": "cat"}), "untrusted_uuid"),
        (chat("A", vllm_xargs={"steering": 1}), "unlisted_field"),
        (chat("A", kv_transfer_params={"mrope_position_delta": 3}), "refused_field"),
    ],
)
def test_what_the_engine_refuses_is_refused_for_the_same_reason(site, body, reason):
    assert not site.adapter.track(site.front_end.request(body)).start().reads
    assert reason in site.adapter.bypasses
    with pytest.raises(IdentityError) as refusal:
        site.published.engine().keys(from_render(site.reply(body)))
    assert refusal.value.reason == reason


def test_a_reply_leaves_out_embeddings_that_come_without_media(site):
    one, other = chat("A", embedded(1)), chat("A", embedded(2))
    assert from_render(site.reply(one)) == from_render(site.reply(other))
    with pytest.raises(IdentityError, match="leaves them out"):
        site.published.request(site.reply(one), one)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": ["One", "Two"]}, "2 prompts"),
        ({"prompt_embeds": embeddings(1)}, "refused: No token_ids"),
        (chat("A", max_tokens=10**6), "refused: .*max_"),
        (chat("A", cache_salt="secret", temperature="secret"), "refused: .*validation error"),
    ],
    ids=["two prompts", "embeddings", "too long", "malformed"],
)
def test_the_server_s_other_replies(site, body, message):
    with pytest.raises(RequestError, match=message) as refusal:
        from_render(site.reply(body))
    assert "secret" not in str(refusal.value)
