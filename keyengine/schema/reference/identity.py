"""The well-formed requests that a config refuses, from docs/spec/request.md."""

import re

from keyengine.schema.reference.values import Json, require

COVERED_BY = {
    "mm": "mm_hash",
    "lora": "lora",
    "cache_salt": "cache_salt",
    "embed_rows": "prompt_embeds",
    "tags": "tags",
}
COUNTER = re.compile(r"(\A|:)renderer[0-9]*-mm-[0-9]+-[0-9A-Za-z_\x80-\U0010ffff]+-[0-9]+\Z")


def check_identity(config: Json, request: Json) -> None:
    for field, producer in COVERED_BY.items():
        require(not request[field] or producer in config["producers"], "uncovered")
    require(not request["for_plugins"], "uncovered")
    trusts_uuids = config["producer"].get("mm_hash", {}).get("trust_uuids")
    for item in request["mm"]:
        identifier = item["identifier"]
        require(not COUNTER.search(identifier), "counter-id")
        if identifier.startswith("uuid:") or ":uuid:" in identifier:
            require(request["cache_salt"] or trusts_uuids, "client-uuid")
    if request["lora"] and config["producer"].get("lora", {}).get("require_digest"):
        require("digest" in request["lora"], "lora-digest")
    if config["placeholder_token_ids"]:
        check_placeholders(config["placeholder_token_ids"], request)


def check_placeholders(ids: list[int], request: Json) -> None:
    tokens = request["tokens"]
    found = [position for position, token in enumerate(tokens) if token in ids]
    spans = [range(item["offset"], item["offset"] + item["length"]) for item in request["mm"]]
    for position in found:
        require(any(position in span for span in spans), "stray-placeholder")
    for span in spans:
        if span.stop <= len(tokens):
            require(any(position in span for position in found), "empty-span")
