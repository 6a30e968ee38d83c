"""From an OpenAI request body to the requests that an engine made of it."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from keyengine.adapters.vllm.chat_parts import content_parts
from keyengine.adapters.vllm.rendered import read_reply
from keyengine.convert.items import Body, Known, Unknown
from keyengine.convert.render import RenderClient, RenderError
from keyengine.errors import IdentityError, KeyEngineError, quote
from keyengine.request import Request
from keyengine.request.identity import LoRA

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"

_OF_A_CLIENT = "a client or a gateway acts on it before vLLM sees the body; log what vLLM got"
_OF_ANTHROPIC = "it belongs to Anthropic's API, whose prompts vLLM builds in another way"
# The render server would pass over these, and give the tokens of some other request.
_UNRENDERED = {
    "prompt_embeds": "a log cannot hold embeddings",
    **dict.fromkeys(["system", "stop_sequences", "anthropic_version"], _OF_ANTHROPIC),
    **dict.fromkeys(["extra_body", "extra_headers", "extra_key", "tags"], _OF_A_CLIENT),
    **dict.fromkeys(["lora", "lora_name", "lora_path", "lora_request"], _OF_A_CLIENT),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")
_TRUNCATING = ("truncate_prompt_tokens", "suffix")


class Bodies:
    """Threads share it."""

    def __init__(
        self,
        client: RenderClient | None,
        *,
        base_models: Sequence[str] = (),
        lora_digests: Mapping[str, str] | None = None,
        fetch_media: bool = False,
        waived: Collection[str] = (),
    ) -> None:
        self.client = client
        self.waived = waived
        self._stated_models = base_models
        self._digests = lora_digests or {}
        self._fetch_media = fetch_media
        self._lock = threading.Lock()
        self._listed: list[str] | RenderError | None = None

    def lora(self, name: str) -> LoRA:
        return LoRA(name, self._digests.get(name))

    def read(self, reply: Mapping[str, Any], lora: LoRA | None) -> Request:
        try:
            return read_reply(reply, lora=lora, waive=self.waived)
        except IdentityError as error:
            if error.reason != "unlisted_field":
                raise
            problem = str(error).partition("; if it does not")[0]  # its advice is for an engine
            raise IdentityError(f"{problem}; if it does not, name it in --ignore-field") from None

    def convert(self, body: Body) -> Known | Unknown:
        try:
            return Known(body.origin, self._requests(body))
        except KeyEngineError as error:
            return Unknown(body.origin, str(error))

    def _requests(self, body: Body) -> list[Request]:
        fields = body.fields
        self._check(fields)
        if self.client is None:
            replies = _without_rendering(fields)
            served = list(self._stated_models)
        else:
            served = self._served_models(self.client)
            # A render server knows no LoRA's name.
            endpoint = CHAT if "messages" in fields else COMPLETION
            replies = self.client.render(endpoint, fields | {"model": served[0]})
        lora = body.logged.lora if body.logged else self._lora_of(fields.get("model"), served)
        return [self.read(reply, lora) for reply in replies]

    def _check(self, fields: dict[str, Any]) -> None:
        for name in fields:
            if name in _UNRENDERED and name not in self.waived and fields[name] is not None:
                raise IdentityError(f"the body has {name!r}, and {_UNRENDERED[name]}")
        for part in media_parts(fields):
            if "prompt_embeds" in (part.get("type"), *part):
                raise IdentityError("the body has embeddings, which a log cannot hold")
            if not self._fetch_media and any(map(_is_remote, _urls_in(part))):
                raise IdentityError(
                    "the body names media by a URL, which may hold something else by now; if none "
                    "has changed, give --fetch-media"
                )

    def _served_models(self, client: RenderClient) -> list[str]:
        with self._lock:
            if self._listed is None:
                try:
                    self._listed = client.base_models()
                except RenderError as error:
                    self._listed = list(self._stated_models) or error
        if isinstance(self._listed, RenderError):
            raise RenderError(str(self._listed))
        return self._listed

    def _lora_of(self, model: object, served: Sequence[str]) -> LoRA | None:
        if model is None or model == "":
            return None
        if not isinstance(model, str):
            raise IdentityError(f"model is {quote(model)}; expected a name")
        if model in self._digests:
            return self.lora(model)
        if model in served or model in self._stated_models:
            return None
        if not served:
            raise IdentityError(
                f"{quote(model)} may name the base model or a LoRA; give --render or --base-model"
            )
        return self.lora(model)


def media_parts(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The parts of a chat's messages that are not text."""
    return (part for part in content_parts(fields) if part.get("type") not in _TEXT_PARTS)


def _urls_in(part: dict[str, Any]) -> Iterator[object]:
    for name, value in part.items():
        if name.endswith("url"):
            yield value.get("url") if isinstance(value, dict) else value


def _is_remote(url: object) -> bool:
    return isinstance(url, str) and url[:5].lower() != "data:"


def _without_rendering(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The replies for a completion whose prompts are token ids already."""
    prompt = fields.get("prompt")
    prompts = prompt if isinstance(prompt, list) and prompt else [None]
    if isinstance(prompts[0], int):
        prompts = [prompts]
    is_tokens = all(isinstance(each, list) for each in prompts) and "messages" not in fields
    if not is_tokens or any(fields.get(name) is not None for name in _TRUNCATING):
        raise IdentityError("only vLLM can tell this body's tokens; give --render URL")
    names = ("cache_salt", "kv_transfer_params", "ec_transfer_params")
    identity = {name: fields.get(name) for name in names}
    sampling = {"extra_args": fields.get("vllm_xargs")}
    return [{"token_ids": tokens, "sampling_params": sampling, **identity} for tokens in prompts]
