"""One prompt under two images, two adapters and two tenants: what they share, where they part."""

from pathlib import Path

from keyengine import KeyEngine, kernel
from keyengine.explain import explain
from keyengine.logs import read_log

HERE = Path(__file__).parent

engine = KeyEngine.from_config(HERE / "keyengine.toml")
requests = {entry.request_id: entry.request for entry in read_log(HERE / "requests.jsonl")}
first = requests["cat"]
image = first.mm[0]

print(f"Hashing with {kernel.describe()}\n")
print(
    f"{len(requests)} requests with the same {len(first.tokens)} tokens; the image fills ", end=""
)
print(f"[{image.offset}, {image.end}). Each key's first digits:\n")
print(" " * 17 + "".join(f"{f'[{start}, {end})':10}" for start, end in engine.keys(first).spans))
seen = set()
for name, request in requests.items():
    keys = engine.keys(request)
    cells = [key.digest.hex()[:6] + ("*" if key in seen else "") for key in keys]
    print(f"  {name:15}{''.join(f'{cell:10}' for cell in cells)}".rstrip())
    seen.update(keys)
print("\n  * a hit: an earlier request has this key")

for a, b in (("cat", "dog"), ("adapter-sql", "adapter-chat"), ("tenant-acme", "tenant-globex")):
    print(f"\n== A: {a}, B: {b} ==\n{explain(engine, requests[a], requests[b])}")
print(f"\nA whole key: {engine.keys(first)[0]}")
