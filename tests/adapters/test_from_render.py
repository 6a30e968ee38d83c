"""What a gateway may pass to `from_render`. tests/engines/routers has a real server's replies."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from publishing import publish

from keyengine import IdentityError, LoRA, Media, Request, RequestError
from keyengine.adapters.vllm import PublishedConfig, from_render
from support import BASE

FEATURES = {
    "mm_hashes": {"image": ["content:9f2c"]},
    "mm_placeholders": {"image": [{"offset": 1, "length": 2}]},
}
REPLY = {"token_ids": [5, 6, 6, 7], "features": FEATURES, "cache_salt": "acme", "model": "chat"}
REQUEST = Request([5, 6, 6, 7], mm=[Media("content:9f2c", 1, 2)], cache_salt="acme")
SQL = LoRA("sql", "ab12")


@pytest.mark.parametrize("value", [REPLY, [REPLY]], ids=["chat", "completion"])
def test_a_reply_may_be_decoded_or_not(value):
    text = json.dumps(value)
    for form in (value, text, text.encode(), bytearray(text.encode())):
        assert from_render(form) == REQUEST
    assert from_render(value, lora=SQL) == REQUEST.replace(lora=SQL)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([REPLY, REPLY], "2 prompts"),
        ([], "0 prompts"),
        (None, "pass its JSON"),
        (object(), "pass its JSON"),
        ("<html>Bad Gateway", "not JSON"),
        (b'"\xff"', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"token_ids": [1], "cache_salt": "acme", "cache_salt": null}', "a name twice"),
        ({"error": {"message": "The model `x` does not exist."}}, "refused: The model `x`"),
        ({"error": "Unauthorized"}, "refused: Unauthorized"),
        ({"detail": "Not Found"}, "refused: Not Found"),
        ({"error": {"message": "1 error:\x1b {'input': 'acme'}"}}, r"refused: 1 error:\\x1b$"),
        ({"choices": [], "model": "chat"}, "no render reply.*token_ids"),
        ({"token_ids": []}, "no tokens"),
        ({"token_ids": [1.5]}, "token"),
        (REPLY | {"content_parts": [{}]}, "content_parts"),
        (REPLY | {"features": FEATURES | {"crop": 1}}, "crop"),
        (REPLY | {"features": FEATURES | {"mm_hashes": {}}}, "no identifier"),
        (REPLY | {"sampling_params": {"extra_args": {"steer": 1}}}, "steer"),
        (REPLY | {"kv_transfer_params": {"shift": 1}}, "shift"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_whole_reply_is_refused(reply, message):
    with pytest.raises(RequestError, match=message):
        from_render(reply)


@pytest.mark.parametrize(
    ("lora", "reason"),
    [
        ("sql", "lora_digest_required"),
        (LoRA("sql"), "lora_digest_required"),
        (Path("loras/sql"), "lora_digest_required"),
        (LoRA("sql", "ab12", start=2), "lora_start"),
    ],
)
def test_a_lora_that_vllm_never_keys_so_is_refused(lora, reason):
    with pytest.raises(IdentityError) as refusal:
        from_render(REPLY, lora=lora)
    assert refusal.value.reason == reason


def test_a_published_config_adds_the_engine_s_loras_and_waivers(tmp_path):
    def chat(*types):
        return {"messages": [{"role": "user", "content": [{"type": kind} for kind in types]}]}

    with closing(publish(tmp_path / "c", BASE | {"waive": ["extra_args.trace"]})) as publisher:
        for name in ("sql", "image", "audio"):
            publisher.name_lora(name, "ab12")
    published = PublishedConfig(tmp_path / "c")
    traced = REPLY | {"sampling_params": {"extra_args": {"trace": 1}}}
    assert published.request(traced, {"model": "chat"}) == REQUEST
    bodies = [
        chat("text", "image_url") | {"model": "sql"},
        chat("text", "image_url"),
        chat("input_audio"),
        chat("image_url", "audio_url"),
    ]
    loras = [published.request(REPLY, body).lora for body in bodies]
    assert loras == [SQL, LoRA("image", "ab12"), LoRA("audio", "ab12"), None]
    for body in ("sql", {"model": ["sql"]}, {"model": "other"}, chat("prompt_embeds")):
        with pytest.raises(RequestError):
            published.request(REPLY, body)


def test_a_gateway_imports_no_engine(tmp_path):
    publish(tmp_path / "c", BASE).close()
    program = f"""
import sys
class Spy:
    def find_spec(self, name, *_):
        print(name.partition(".")[0])
sys.meta_path.insert(0, Spy())
from keyengine.adapters.vllm import PublishedConfig, from_render
published = PublishedConfig({str(tmp_path / "c")!r})
assert from_render({REPLY!r}) == published.request({REPLY!r}, {{}})
published.engine().keys(from_render({REPLY!r})).event_hashes()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tried = set(done.stdout.split())
    assert "keyengine" in tried and not tried & {"vllm", "torch", "transformers", "lmcache"}
