"""Chat requests as a client sends them."""

import base64
import io

from PIL import Image

STORY = "The ferry left the harbour at dawn, and the gulls followed it out to sea. " * 4


def image(colour):
    content = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(content, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chat(opening, *parts, **fields):
    content = [{"type": "text", "text": f"{opening}. {STORY}"}, *parts]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


AFTER = {"type": "text", "text": STORY}
# The two of a pair have the same tokens, and different KV.
PAIRS = {
    "images": [chat("Look", image(colour), AFTER) for colour in ("red", "blue")],
    "salts": [chat("Hello", cache_salt=salt) for salt in ("acme", "bravo")],
    "LoRAs": [chat("Query", model=name) for name in ("a", "b")],
}
