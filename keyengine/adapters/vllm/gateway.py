"""From an OpenAI request to an engine's keys, outside the engine. It imports no vLLM or torch."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from keyengine.adapters.common.published import ConfigFollower, Notice
from keyengine.adapters.vllm.chat_parts import has_embeddings, modalities
from keyengine.adapters.vllm.rendered import carries_embeddings, one_reply, read_reply
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.producers.base import Producer
from keyengine.request import Request
from keyengine.request.identity import LoRA


def from_render(reply: Any, *, lora: LoRA | None = None) -> Request:
    """The `Request` for the JSON reply of vLLM's render endpoint, decoded or not.

    A reply does not say whether its model is a LoRA, so pass `lora` with the engine's digest.
    `PublishedConfig.request` does that for you. Identity that cannot be read is refused.
    """
    return _read(one_reply(reply), _as_vllm_keys_it(lora))


class PublishedConfig(ConfigFollower):
    """Follows the file of an engine's `keyengine.write_config`. Threads can share it.

    Each call looks at the file, and raises `ConfigError` while it is missing or damaged.
    """

    def __init__(self, path: str | os.PathLike[str], *, plugins: Sequence[Producer] = ()) -> None:
        super().__init__(path, plugins)

    def engine(self) -> KeyEngine:
        """The engine for the weights that are loaded now. `IdentityError` while none is named."""
        current = self._current()
        current.check_weights()
        return current.engine

    def lora(self, model: str | None) -> LoRA | None:
        """What a request's `model` names: a LoRA with its digest, or None for the base model."""
        return _lora_named(model, self._current().notice)

    def request(self, reply: Any, body: Mapping[str, Any]) -> Request:
        """`from_render` with the engine's LoRAs and waivers. `body` is what the client sent."""
        if not isinstance(body, Mapping):
            raise RequestError(f"the body is {quote(body)}; pass the client's JSON object, decoded")
        current = self._current()
        rendered = one_reply(reply)
        if has_embeddings(body) and not carries_embeddings(rendered):
            raise IdentityError(
                "the body has prompt embeddings, and the render reply leaves them out",
                reason="prompt_embeds",
            )
        lora = _lora_named(body.get("model"), current.notice)
        if lora is None:
            lora = _default_lora(body, current.notice)
        return _read(rendered, lora, current.engine.config.waive)


def _read(reply: Mapping[str, Any], lora: LoRA | None, waive: Collection[str] = ()) -> Request:
    request = read_reply(reply, lora=lora, waive=waive)
    if not request.packed_tokens:
        raise RequestError("this is no render reply: it has no tokens")
    return request


def _as_vllm_keys_it(lora: object) -> LoRA | None:
    if lora is None:
        return None
    if not isinstance(lora, LoRA) or lora.digest is None:
        given = lora.name if isinstance(lora, LoRA) else lora
        raise IdentityError(
            f"lora is {quote(given)}, and vLLM keys a LoRA by the digest of its files; pass "
            "PublishedConfig(path).lora(name), or LoRA(name, adapter_digest(folder))",
            reason="lora_digest_required",
        )
    if lora.start:
        raise IdentityError(
            f"the LoRA starts at token {lora.start}, and vLLM applies a LoRA to the whole prompt; "
            "leave start at 0",
            reason="lora_start",
        )
    return lora


def _lora_named(model: object, notice: Notice) -> LoRA | None:
    if not isinstance(model, str | None):
        raise RequestError(f"model is {quote(model)}; expected a name")
    # As in vLLM, a LoRA's name goes before the base model's.
    if model is not None and model in notice.loras:
        if (digest := notice.loras[model]) is None:
            raise IdentityError(
                f"the engine is not sure which weights the LoRA {quote(model)} has, so it shares "
                "no KV for it; its log says why",
                reason="adapter_unsure",
            )
        return LoRA(model, digest)
    if not model or model in notice.models:
        return None
    raise IdentityError(
        f"the engine has published no LoRA {quote(model)}, and it calls its base model "
        f"{' or '.join(map(quote, notice.models))}",
        reason="unknown_model",
    )


def _default_lora(body: Mapping[str, Any], notice: Notice) -> LoRA | None:
    """vLLM applies a LoRA that is named after a modality, if a chat has just one such."""
    names = [name for name in modalities(body) if name in notice.loras]
    return _lora_named(names[0], notice) if len(names) == 1 else None
