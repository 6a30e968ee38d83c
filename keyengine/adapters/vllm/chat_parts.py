"""What the body of an OpenAI request holds besides text."""

from collections.abc import Iterator, Mapping
from typing import Any


def content_parts(body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict):
                yield part


def has_embeddings(body: Mapping[str, Any]) -> bool:
    if body.get("prompt_embeds") is not None:
        return True
    return any("prompt_embeds" in (part.get("type"), *part) for part in content_parts(body))


def modalities(body: Mapping[str, Any]) -> set[str]:
    """As vLLM reads them off the parts' types: `image_url` is "image", `input_audio` "audio"."""
    types = [kind for part in content_parts(body) if isinstance(kind := part.get("type"), str)]
    return {
        kind.removeprefix("input_") if kind.startswith("input_") else kind.partition("_")[0]
        for kind in types
    }
