"""Sends each chat request to the engine that holds most of its prefix. See docs/routers.md.

It reads one JSON body from each line of standard input, and prints a line of JSON for each.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import urllib3
import zmq
from dynamo._core import RadixTree, compute_block_hash_for_seq

from keyengine import KeyEngineError
from keyengine.adapters.vllm import PublishedConfig

Json = dict[str, Any]
CHAT = "/v1/chat/completions"


@dataclass
class Engine:
    url: str
    events: zmq.Socket[bytes]
    published: PublishedConfig
    next_batch: int = 0
    requests_sent: int = 0


class Router:
    """Each of `engines` is a URL, the endpoint of its KV events, and its written config."""

    def __init__(self, render_url: str, engines: Sequence[Sequence[str]]) -> None:
        self.render_url = render_url
        self.tree = RadixTree()
        self.engines = []
        for url, endpoint, config in engines:
            events = zmq.Context.instance().socket(zmq.SUB)
            events.subscribe(b"")
            events.connect(endpoint)
            self.engines.append(Engine(url, events, PublishedConfig(config)))

    def send(self, body: Json) -> Json:
        blocks = self.blocks_held(body)
        chosen = max(range(len(blocks)), key=lambda n: (blocks[n], -self.engines[n].requests_sent))
        self.engines[chosen].requests_sent += 1
        reply = json.loads(post(self.engines[chosen].url + CHAT, body))
        return {"engine": chosen, "blocks": blocks, "reply": reply}

    def blocks_held(self, body: Json) -> list[int]:
        """How many of the prompt's first blocks each engine has."""
        # A render server knows no LoRA's name, and we need the media's ids but not its tensors.
        rendered = post(
            f"{self.render_url}{CHAT}/render", body | {"model": None, "mm_payload": "none"}
        )
        blocks = []
        for number, engine in enumerate(self.engines):
            try:
                self.read_events(number, engine)
                hashes = self.hashes_of_request(engine.published, rendered, body)
            except KeyEngineError as error:  # the engine can still answer it
                print(f"no keys for engine {number}: {error}", file=sys.stderr)
                hashes = []
            blocks.append(self.tree.find_matches(hashes).scores.get((number, 0), 0))
        return blocks

    def hashes_of_request(self, published: PublishedConfig, reply: bytes, body: Json) -> list[int]:
        return published.engine().keys(published.request(reply, body)).event_hashes()

    def hashes_of_event(self, event: Json) -> list[int]:
        return list(event["block_hashes"])

    def read_events(self, number: int, engine: Engine) -> None:
        while engine.events.poll(0):
            _topic, sequence, payload = engine.events.recv_multipart()
            if int.from_bytes(sequence) != engine.next_batch:
                self.tree.clear_all_blocks(number)  # it restarted, or we missed a removal
            engine.next_batch = int.from_bytes(sequence) + 1
            _time, events, *_ = msgspec.msgpack.decode(payload)
            for event in events:
                if event["type"] == "AllBlocksCleared":
                    self.tree.clear_all_blocks(number)
                elif event["medium"] == "GPU":  # vLLM's own cache, on any device
                    change = {"event_id": engine.next_batch, "data": self.change_of(event)}
                    self.tree.apply_event(number, json.dumps(change).encode())

    def change_of(self, event: Json) -> Json:
        if event["type"] == "BlockRemoved":
            return {"removed": {"block_hashes": event["block_hashes"]}}
        # The tree finds a block by `tokens_hash`. `block_hash` is a handle for later events.
        pairs = zip(event["block_hashes"], self.hashes_of_event(event), strict=True)
        blocks = [{"block_hash": handle, "tokens_hash": found_by} for handle, found_by in pairs]
        return {"stored": {"parent_hash": event["parent_block_hash"], "blocks": blocks}}

    def close(self) -> None:
        for engine in self.engines:
            engine.events.close(linger=0)


class TokensOnlyRouter(Router):
    """For comparison: it hashes tokens alone, so it takes one image or salt for another."""

    def hashes_of_request(self, published: PublishedConfig, reply: bytes, body: Json) -> list[int]:
        tokens = published.request(reply, body).tokens.tolist()
        return list(compute_block_hash_for_seq(tokens, published.engine().config.chunk_size))

    def hashes_of_event(self, event: Json) -> list[int]:
        return list(compute_block_hash_for_seq(event["token_ids"], event["block_size"]))


def post(url: str, body: Json) -> bytes:
    return urllib3.request("POST", url, json=body, timeout=600).data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--render", required=True, metavar="URL")
    parser.add_argument(
        "--engine", required=True, action="append", nargs=3, metavar=("URL", "EVENTS", "CONFIG")
    )
    parser.add_argument("--tokens-only", action="store_true", help=TokensOnlyRouter.__doc__)
    options = parser.parse_args()
    router = (TokensOnlyRouter if options.tokens_only else Router)(options.render, options.engine)
    for line in filter(str.strip, sys.stdin):
        print(json.dumps(router.send(json.loads(line))), flush=True)
    router.close()


if __name__ == "__main__":
    main()
