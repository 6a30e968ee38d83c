"""Tokens and names that are safe to hand to stock LMCache where it is addressed by tokens alone.

Its SDK and its TensorRT-LLM connectors hash the tokens that they are given and ignore the rest of
a request. They get *carrier tokens* instead, in which each chunk spells its own schema 2 digest.
See docs/lmcache-sdk.md.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from msgspec import Struct

from keyengine.adapters.transformers import model_config
from keyengine.config import Config, ConfigSource
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, RequestError, quote
from keyengine.identity import LoRA, Media
from keyengine.request import Request
from keyengine.schema import targets
from keyengine.tokens import unpack

__all__ = ["Address", "address", "media_from_runs", "model_name", "to_config", "to_request"]


class Address(Struct, frozen=True):
    """What to tell LMCache in place of the model's name, the prompt and the salt.

    `tokens` stands for the prompt's full chunks, position for position. Never give it to a model.
    """

    model_name: str
    tokens: list[int]
    cache_salt: str

    def __repr__(self) -> str:
        return f"<Address of {len(self.tokens)} tokens under {self.model_name}>"


def to_config(hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a model's Hugging Face config, with the placeholder guard switched on."""
    name = model_config.as_mapping(hf_config).get("_name_or_path")
    derived: dict[str, Any] = {
        "kv_dtype": model_config.dtype_of(hf_config),
        "placeholder_token_ids": model_config.placeholder_ids(hf_config),
        "namespace": model_config.namespace_of(hf_config),
        "phase": "native",
        "target": "lmcache-mp",
    }
    if name:
        derived |= {"model": name, "revision": model_config.resolved_revision(name, None)}
    return model_config.merge_config(derived, settings, fixed=("phase", "target"))


def to_request(engine_request: Any) -> Request:
    """The request for token ids, or for a mapping of `tokens` and the arguments of `Request`.

    Media and the adapter may be mappings too, as in a request log.
    """
    if isinstance(engine_request, Request):
        return engine_request
    if not isinstance(engine_request, Mapping):
        return Request(engine_request)
    fields = dict(engine_request)
    fields.pop("request_id", None)
    if fields.get("tokens") is None or not all(isinstance(name, str) for name in fields):
        raise RequestError("the request has no 'tokens', or a field whose name is not text")
    if isinstance(fields.get("mm"), list | tuple):
        fields["mm"] = [_built(Media, item) for item in fields["mm"]]
    return Request(**fields | {"lora": _built(LoRA, fields.get("lora"))})


def _built(kind: type[Media | LoRA], value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    try:
        return kind(**{name: part for name, part in value.items() if part is not None})
    except TypeError as error:
        known = ", ".join(kind.__struct_fields__)
        raise RequestError(f"{kind.__name__} takes the fields {known}: {error}") from None


def media_from_runs(items: Iterable[tuple[str, Sequence[tuple[int, int]]]]) -> list[Media]:
    """Media for items that may have gaps. Each is an identifier and its runs of (offset, length).

    An item gets one span from its first run to its last, as in vLLM, since the tokens show the
    gaps. They do not show whose gaps they are, so items that interleave get a span for each run.
    """
    pieces = []
    for identifier, runs in items:
        if not runs:
            raise RequestError(
                f"the media item {quote(identifier)} has no position; give its runs of tokens",
                reason="media_positions",
            )
        spans = [Media(identifier, offset, length) for offset, length in runs]
        start, end = min(span.offset for span in spans), max(span.end for span in spans)
        pieces.append((Media(identifier, start, end - start), spans))
    pieces.sort(key=lambda piece: piece[0].offset)
    reached = [0, *accumulate((whole.end for whole, _ in pieces), max)]
    media = []
    for at, (whole, spans) in enumerate(pieces):
        meets_next = at + 1 < len(pieces) and pieces[at + 1][0].offset < whole.end
        media += spans if meets_next or whole.offset < reached[at] else [whole]
    return media


def model_name(engine: KeyEngine) -> str:
    """The name under which the engine's workers register with the server, and the SDK connects."""
    return address(engine, ()).model_name


def address(engine: KeyEngine, request: Any) -> Address:
    """Where the KV of `request` lives. It takes whatever `to_request` does, or raises."""
    config = engine.config
    if (config.target, config.phase) != ("lmcache-mp", "native"):
        # Entries that these paths wrote with the prompt's own tokens left the media out.
        raise ConfigError(
            f"the target is {config.target!r} and the phase {config.phase!r}; carrier tokens need "
            "target = 'lmcache-mp' and phase = 'native'"
        )
    keys = engine.keys(to_request(request))
    tokens = unpack(targets.carrier_tokens(keys, config.chunk_size)).tolist()
    return Address(targets.model_name(keys.scope, mp=True), tokens, keys.scope.tenant or "")
