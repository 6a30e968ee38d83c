"""Joins the lines that vLLM logs for one request.

"Received request" has its LoRA and its parameters. At DEBUG, "details" comes before it with the
tokens, and on recent releases "JSON body" before that. Only the body shows a salt or media.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from keyengine.convert.bodies import Bodies, media_parts
from keyengine.convert.items import Body, Item, Known, LoggedLoRA, Origin, Unknown
from keyengine.convert.vllm_lines import Message, argument, fields_of, tokens_in
from keyengine.errors import IdentityError, KeyEngineError, LogError, quote
from keyengine.logs.fields import decode
from keyengine.request.identity import LoRA

# The server puts a word before the body's id, and numbers its prompts.
_AROUND_BODY_ID = re.compile(r"[a-z]+[-_](.+?)(?:[-_][0-9]+)?")
_RENDERED = ("chatcmpl-", "cmpl-")
_TOKENIZING = ("tokenize-", "tokn-")
_MOST_WAITING_CHARACTERS = 64 << 20
_MOST_WAITING = 4096
_NO_TOKENS = (
    "vLLM logged no tokens for the request; it does so with VLLM_LOGGING_LEVEL=DEBUG and no "
    "--max-log-len"
)


@dataclass
class _Waiting:
    origin: Origin
    message: Message
    is_used: bool = False
    is_rendered: bool = False


class VLLMLog:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self._waiting: OrderedDict[tuple[str, str], _Waiting] = OrderedDict()
        self._waiting_characters = 0
        self._lora_paths: dict[str, object] = {}

    def read(self, origin: Origin, message: Message) -> Iterator[Item]:
        origin = origin._replace(request_id=message.request_id)
        if message.kind == "received":
            try:
                yield from self._received(origin, message)
            except KeyEngineError as error:
                yield Unknown(origin, str(error))
            return
        key = (message.kind, message.request_id)
        if key in self._waiting:
            yield from self._let_go(key)
        self._waiting[key] = _Waiting(origin, message)
        self._waiting_characters += len(message.text)
        while len(self._waiting) > _MOST_WAITING or (
            len(self._waiting) > 2 and self._waiting_characters > _MOST_WAITING_CHARACTERS
        ):
            yield from self._let_go(next(iter(self._waiting)))

    def finish(self) -> Iterator[Item]:
        for key in list(self._waiting):
            yield from self._let_go(key)

    def _let_go(self, key: tuple[str, str]) -> Iterator[Item]:
        waiting = self._waiting.pop(key)
        self._waiting_characters -= len(waiting.message.text)
        if waiting.is_used:
            return
        if waiting.message.kind == "details":
            yield Unknown(waiting.origin, 'no "Received request" line says which LoRA it had')
        elif waiting.message.request_id != "N/A":  # as of a call to /tokenize
            fields = _body_of(waiting)
            if fields is None:
                yield Unknown(waiting.origin, "the logged body is cut short")
            else:
                yield Body(waiting.origin, fields)

    def _received(self, origin: Origin, message: Message) -> Iterator[Item]:
        details = self._waiting.get(("details", message.request_id))
        is_fresh = details is not None and not details.is_used
        logged_body = self._logged_body(message.request_id)
        for waiting in filter(None, (details, logged_body)):
            waiting.is_used = True
        fields = fields_of(message)
        if details is not None and is_fresh:
            fields = fields_of(details.message) | fields
        if fields.get("params") == "None" and message.request_id.startswith(_TOKENIZING):
            return  # it computes no KV
        lora = self._lora(fields)
        body = None if logged_body is None else _body_of(logged_body)
        has_tokens = fields.get("prompt_token_ids", "None") not in ("None", "[]")
        if logged_body and body and (not has_tokens or any(media_parts(body))):
            if not message.request_id.startswith(_RENDERED):
                raise LogError("only a chat or a completion can be rendered")
            if not logged_body.is_rendered:
                logged_body.is_rendered = True
                yield Body(origin, body, LoggedLoRA(lora))
            return
        if not has_tokens:
            raise LogError(_NO_TOKENS)
        reply = _as_reply(fields) | {"cache_salt": (body or {}).get("cache_salt")}
        is_shown = body is not None and not body.keys().isdisjoint(("messages", "prompt"))
        yield Known(origin, [self._bodies.read(reply, lora)], hides_salt=not is_shown)

    def _logged_body(self, request_id: str) -> _Waiting | None:
        names = [request_id, request_id.partition("-")[2]]
        if inner := _AROUND_BODY_ID.fullmatch(request_id):
            names.append(inner[1])
        return next(filter(None, (self._waiting.get(("body", name)) for name in names)), None)

    def _lora(self, fields: dict[str, str]) -> LoRA | None:
        if fields.get("prompt_embeds shape", "None") != "None":
            raise IdentityError("the request had embeddings, which a log cannot hold")
        if fields.get("prompt_adapter_request", "None") != "None":
            raise IdentityError("the request had a prompt adapter, which no key describes")
        logged = fields.get("lora_request")
        if logged == "None":
            return None
        name = argument(logged or "", "lora_name")
        if logged is None or not isinstance(name, str):
            raise LogError("the line does not say which LoRA the request had")
        path = argument(logged, "lora_path")
        if self._lora_paths.setdefault(name, path) != path or argument(logged, "load_inplace"):
            raise IdentityError(
                f"the LoRA {quote(name)} was loaded anew, so the name is no identity"
            )
        if argument(logged, "is_3d_lora_weight"):
            raise IdentityError(f"the LoRA {quote(name)} was read as 3D, which its digest omits")
        return self._bodies.lora(name)


def _body_of(waiting: _Waiting) -> dict[str, Any] | None:
    with suppress(LogError):
        return decode(waiting.message.text)
    return None


def _as_reply(fields: dict[str, str]) -> dict[str, Any]:
    params = fields.get("params", "")
    if argument(params, "extra_kwargs"):
        raise IdentityError("the pooling request had extra_kwargs, which may change its KV")
    return {
        "token_ids": tokens_in(fields["prompt_token_ids"]),
        "sampling_params": {"extra_args": argument(params, "extra_args")},
    }
