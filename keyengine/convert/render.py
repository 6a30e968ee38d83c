"""A client of vLLM's render endpoint. Threads share it."""

import os
import threading
from typing import Any

import msgspec
import urllib3

from keyengine._util.redact import without_credentials
from keyengine.errors import ConfigError, KeyEngineError, printable

_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_FAILURES_TO_GIVE_UP = 16
_BACKOFF_SECONDS = 0.25
_ENDPOINT_PATHS = ("/render", "/completions", "/chat", "/v1")


class RenderError(KeyEngineError):
    reason = "render"


class RenderClient:
    def __init__(self, url: str, *, connections: int, retries: int, timeout: float) -> None:
        try:
            parsed = urllib3.util.parse_url(url)
        except ValueError:
            parsed = urllib3.util.Url()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.auth or parsed.query:
            raise ConfigError(
                f"--render is {without_credentials(url)!r}; give the server as http://HOST:PORT, "
                "and its key, if it has one, in VLLM_API_KEY"
            )
        path = (parsed.path or "").rstrip("/")
        for ending in _ENDPOINT_PATHS:
            path = path.removesuffix(ending)
        self._root = f"{parsed.scheme}://{parsed.netloc}{path}"
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            headers["Authorization"] = f"Bearer {key}"
        self._pool = urllib3.PoolManager(maxsize=connections, headers=headers, timeout=timeout)
        self._retry = urllib3.Retry(
            total=retries,
            allowed_methods=None,  # rendering changes nothing, so a POST may be repeated
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=_BACKOFF_SECONDS,
            backoff_max=30,
            respect_retry_after_header=False,
            raise_on_status=False,
        )
        self._lock = threading.Lock()
        self._failures = 0  # in a row

    def base_models(self) -> list[str]:
        """The names that it serves which are no LoRA's."""
        listing = self._call("GET", "/v1/models")
        try:
            names = [str(card["id"]) for card in listing["data"] if not card.get("parent")]
        except (KeyError, TypeError, AttributeError):
            names = []
        if not names:
            raise RenderError(f"{self._root}/v1/models lists no model; is it a vLLM server?")
        return names

    def render(self, endpoint: str, body: dict[str, Any]) -> list[Any]:
        """A reply for each prompt of the body."""
        # With its tensors, the reply for one image would take tens of megabytes.
        content = msgspec.json.encode(body | {"mm_payload": "none"})
        reply = self._call("POST", f"{endpoint}/render", content)
        replies = reply if isinstance(reply, list) else [reply]
        if not replies:
            raise RenderError("the render server's reply holds no prompt")
        return replies

    def _call(self, method: str, path: str, content: bytes | None = None) -> Any:
        if self._failures >= _FAILURES_TO_GIVE_UP:
            raise RenderError("the render server stopped answering; convert again once it is back")
        try:
            # A redirect would send prompts to a server that nobody named.
            response = self._pool.request(
                method, self._root + path, body=content, retries=self._retry, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            self._count(is_down=True)
            cause = getattr(error, "reason", None) or error
            raise RenderError(f"{self._root} does not answer: {_words(cause)}") from None
        self._count(is_down=response.status in (502, 503, 504))
        if response.status != 200:
            raise RenderError(f"{path} answered {response.status}: {_message_of(response.data)}")
        try:
            return msgspec.json.decode(response.data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise RenderError(f"the reply of {path} is not JSON; is it a vLLM server?") from None

    def _count(self, *, is_down: bool) -> None:
        with self._lock:
            self._failures = self._failures + 1 if is_down else 0


def _words(cause: BaseException) -> str:
    """urllib3's own message names an object's address, which differs each time."""
    inner = cause.__cause__
    return getattr(inner, "strerror", None) or str(inner or "") or type(cause).__name__


def _message_of(content: bytes) -> str:
    try:
        message = msgspec.json.decode(content)["error"]["message"]
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, RecursionError):
        message = content[:200].decode(errors="replace")
    return printable(str(message)[:200])
