"""Files that people take for a request log. Each gets one message, and not an error a line."""

import re
from typing import Any, NamedTuple

from keyengine.errors import LogError

_RENDER = "make one with `keyengine convert FILE --render URL`"
_NO_WAY = (
    "it holds no tokens, so it cannot be converted; give `keyengine convert` the requests' bodies "
    "or vLLM's log"
)


class Format(NamedTuple):
    name: str
    advice: str

    def refusal(self) -> LogError:
        message = f"this is {self.name}, not a request log; {self.advice}"
        return LogError(message, reason="other_format")


VLLM_LOG = Format("vLLM's own log", "make one with `keyengine convert FILE`")
BATCH = Format("an OpenAI batch file", _RENDER)
BODY = Format("a file of OpenAI request bodies", _RENDER)
_BATCH_OUTPUT = Format("the output of an OpenAI batch", "convert the batch's input file instead")
_LOOKUP_HASHES = Format("LMCache's lookup-hash log", _NO_WAY)
_LENGTHS = Format("a trace of lengths alone, as Azure's and BurstGPT are", _NO_WAY)

_VLLM_LINE = re.compile(
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\S* \S*\d\d-\d\d \d\d:\d\d:\d\d"
    r"|\((?:APIServer|ApiServer|EngineCore|Worker)\w* pid=\d+\)"
    r"|Received request \S+: (?:prompt|params): "
)
_LENGTHS_HEADER = re.compile(r"timestamp,.*(?:ContextTokens|Request tokens)", re.IGNORECASE)
_LOOK_AT = 400  # characters, since a prompt further on may quote anything


def format_of_record(record: dict[str, Any]) -> Format | None:
    if not record.keys().isdisjoint(("tokens", "hash_ids", "prompt_token_ids")):
        return None
    if "chunk_hashes" in record:
        return _LOOKUP_HASHES
    if "body" in record and "url" in record:
        return BATCH
    if "custom_id" in record and "response" in record:
        return _BATCH_OUTPUT
    if "messages" in record or "prompt" in record or "prompt_embeds" in record:
        return None if isinstance(record.get("prompt_embeds"), bool) else BODY
    if logged_line(record) is not None:
        return VLLM_LOG
    return None


def format_of_text(text: str) -> Format | None:
    """For a line that is no JSON."""
    if text.startswith("{"):
        return None
    if _VLLM_LINE.search(text, 0, _LOOK_AT):
        return VLLM_LOG
    return _LENGTHS if _LENGTHS_HEADER.match(text, 0, _LOOK_AT) else None


def logged_line(record: dict[str, Any]) -> str | None:
    """The line inside a record of vLLM's JSON logging, or of Docker's."""
    for name, companion in (("message", "levelname"), ("log", "stream")):
        if companion in record and isinstance(line := record.get(name), str):
            return line
    return None
