"""Sends one chat request to a vLLM server on this host, and prints how much of it was cached.

The whole reply is appended to replies.jsonl.
"""

import argparse
import base64
import http.client
import io
import json
import os
import sys
from typing import Any

from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def message(topic: str, colour: str | None) -> list[dict[str, Any]]:
    """Prompts on two topics part within their first chunk."""
    story = f"The {topic} stood by the river, and the children passed it on their way to school. "
    if colour is None:
        return [{"type": "text", "text": story * 4 + "What happened next?"}]
    png = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": story + "What colour is this image? Answer with one word."},
    ]


def post(port: int, request: dict[str, Any]) -> Any:
    server = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        headers = {"Content-Type": "application/json"}
        server.request("POST", "/v1/chat/completions", json.dumps(request), headers)
        response = server.getresponse()
    except OSError as error:
        sys.exit(f"vLLM does not answer on port {port}: {error}")
    if response.status != 200:
        sys.exit(f"vLLM answered {response.status}: {response.read().decode()}")
    return json.load(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic", help="a word; each gives another prompt")
    parser.add_argument("--image", metavar="COLOUR", help="begin with a square of this colour")
    parser.add_argument("--lora", help="the name of a served LoRA")
    parser.add_argument("--salt", help="the request's cache_salt")
    parser.add_argument("--port", type=int, default=os.environ.get("API_PORT", "8000"))
    args = parser.parse_args()

    request = {
        "model": args.lora or MODEL,
        "messages": [{"role": "user", "content": message(args.topic, args.image)}],
        "cache_salt": args.salt,
        "temperature": 0,
        "max_tokens": 2,
        "logprobs": True,
        "top_logprobs": 10,
        "return_token_ids": True,
    }
    reply = post(args.port, request)
    asked = " ".join(sys.argv[1:])
    with open("replies.jsonl", "a") as replies:
        print(json.dumps({"asked": asked, "reply": reply}), file=replies)

    tokens = reply["usage"]["prompt_tokens"]
    cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    logprob = reply["choices"][0]["logprobs"]["content"][0]["logprob"]
    print(f"{asked:28} cached {cached:2} of {tokens:3}   logprob {logprob:.3f}")


if __name__ == "__main__":
    main()
