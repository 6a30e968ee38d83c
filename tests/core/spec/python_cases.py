"""What is refused and has no vector, by rule. Each case is a call; some need an empty folder."""

import importlib.metadata
import mmap
import sys
from array import array
from unittest import mock

import numpy
from PIL import Image

from core.spec.calls import from_line
from keyengine import (
    CacheEngineKey,
    Config,
    KeyEngine,
    Media,
    PromptEmbeds,
    Request,
    Scope,
    adapter_digest,
    media_id,
    tenant_handle,
)
from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.producers import placeholder_substitution as drop_ins
from keyengine.producers.mm_hash import MediaHashProducer
from keyengine.targets import lmcache_inprocess, lmcache_mp
from support import make_engine

ITEM = Media("a", 0, 1)
COUNTED = Media("renderer0-mm-1-image-0", 0, 1)
ROWS = numpy.zeros((2, 3))


def torch():
    return importlib.import_module("torch")


def too_deep():
    value = []
    for _ in range(5000):
        value = [value]
    return {"a": value}


def released_view():
    with memoryview(b"abcd") as view:
        return view


def config_file(folder, content):
    (folder / "config.toml").write_bytes(content)
    KeyEngine(folder / "config.toml")


def plugin(**changes):
    members = {"name": "mine", "covers": (), "extra_keys": lambda self, request: []} | changes
    return make_engine(plugins=[type("Plugin", (), members)()])


def plugin_of_two_packages():
    point = importlib.metadata.EntryPoint
    points = [point("mine", f"{name}:Plugin", "keyengine.producers") for name in "ab"]
    installed = importlib.metadata.EntryPoints(points)
    with mock.patch("importlib.metadata.entry_points", return_value=installed):
        make_engine(producers=["mine"])


def tensor_on_a_big_endian_host():
    tensor = torch().zeros(1)
    with mock.patch.object(sys, "byteorder", "big"):
        media_id(tensor)


def animation(folder):
    first, second = (Image.new("L", (2, 2), shade) for shade in (0, 255))
    first.save(folder / "a.gif", save_all=True, append_images=[second])
    with Image.open(folder / "a.gif") as image:
        media_id(image)


def cut_image(folder):
    Image.effect_noise((64, 64), 50).save(folder / "a.png")
    (folder / "a.png").write_bytes((folder / "a.png").read_bytes()[:200])
    with Image.open(folder / "a.png") as image:
        media_id(image)


def lora_in(folder):
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.bin").write_text("weights")
    return LoRAFiles.now(folder)


def lora_that_is_written(folder):
    files = lora_in(folder)
    (folder / "adapter_model.bin").write_text("other weights")
    files.digest()


def lora_that_is_moved(folder):
    files = lora_in(folder)
    folder.rename(folder.with_name("moved"))
    files.last_change()


def tracker(**settings):
    return make_engine(**settings).track(Request([1, 2]))


def tracker_with_too_many_items():
    make_engine().track(Request([], [ITEM])).extend([], [ITEM] * 65_536)


def mp_legacy_keys():
    return make_engine(legacy={"path": "mp"}).legacy_keys(Request([]))


def legacy_names_with_long_tags():
    engine = make_engine(chunk_size=1, legacy={"vllm": False})
    request = Request([1] * 5000, tags={f"t{number}": "v" * 4096 for number in range(8)})
    engine.legacy_keys(request).texts()


def schema_2_keys_without_mm_hash():
    substituting = {"producers": ["placeholder_substitution"], "legacy": {"vllm": False}}
    return make_engine(phase="legacy", **substituting).track(Request([], [ITEM])).keys


def substitute(tokens, hashes=("a",), offset=0):
    span = mock.Mock(offset=offset, length=1)
    drop_ins.apply_mm_hashes_to_token_ids(torch().tensor(tokens), hashes, [span])


def line_with(text):
    return from_line(f'{{"tokens": [], {text}}}')


CASES = {
    "config-file": [
        lambda: KeyEngine(7),
        lambda folder: KeyEngine(folder / "absent.toml"),
        lambda folder: config_file(folder, b'model = "\xff"'),
        lambda folder: config_file(folder, b"model ="),
        lambda folder: config_file(folder, b"#" * (2**20 + 1)),
        lambda folder: config_file(folder, b"a = " + b"[" * 5000),
    ],
    "argument": [
        lambda: make_engine().keys([1, 2]),
        lambda: make_engine().track([1, 2]),
        lambda: make_engine().plan([1, 2]),
        lambda: make_engine().legacy_keys([1, 2]),
        lambda: make_engine().lost_by_legacy_key([1, 2]),
        lambda: make_engine().stored_names([]),
        lambda: make_engine().stored_names(tracker().keys, all_shards=ROWS),
        lambda: make_engine(plugins=7),
        lambda: Config(model="m", kv_dtype=16),
        lambda: Scope(7),
        lambda: Request([], mm=released_view()),
        lambda: make_engine(namespace=too_deep()),
        lambda: Request([], salt="a"),
        lambda: Request([], mm=7),
        lambda: Request([], mm=[("a", 0, 1)]),
        lambda: Request([], extra=too_deep()),
        lambda: Request([], extra={"a": (number for number in [1])}),
        lambda: Request([], extra={"a": released_view()}),
        lambda: Request.from_packed(b"", tokens=[1]),
        lambda: CacheEngineKey.parse(b"ke2"),
        lambda: tenant_handle(7),
        lambda: adapter_digest(7),
        lambda: lmcache_inprocess.address_of([]),
        lambda: lmcache_mp.address_of([], 8),
    ],
    "setting-value": [
        lambda: make_engine(target=10**5000),
        lambda: make_engine(legacy={"schema": 10**5000}),
    ],
    "counter-id": [lambda: [*MediaHashProducer().extra_keys(Request([], [COUNTED]))]],
    "value-kind": [lambda: make_engine(namespace={"a": {1}})],
    "json": [
        lambda: line_with('"extra": ' + "[" * 100_000),
        lambda: line_with('"cache_salt": "\udcff"'),
    ],
    "media-count": [lambda: Request([], mm=[ITEM] * 65_537)],
    "token-count": [
        lambda: Request(numpy.zeros(2**24 + 1, "uint8")),
        lambda: Request(array("B", bytes(2**24 + 1))),
        lambda: Request.from_packed(bytes(4 * 2**24 + 4)),
    ],
    "embeds": [lambda: PromptEmbeds.from_array(numpy.zeros((2**24 + 1, 1), "uint8"))],
    "token-array": [
        lambda: Request(b"abcd"),
        lambda: Request(mmap.mmap(-1, 8)),
        lambda: Request(numpy.ma.masked_equal([1, 2], 2)),
        lambda: Request(torch().nested.as_nested_tensor([torch().zeros(1)], layout=torch().jagged)),
        lambda: Request(numpy.zeros((1, 2), "int32")),
        lambda: Request(numpy.zeros(2)),
        lambda: Request(torch().zeros(2)),
        lambda: Request(torch().zeros((1, 2), dtype=torch().int32)),
        lambda: Request(torch().zeros(2, dtype=torch().int32, device="meta")),
        lambda: Request.from_packed([1]),
        lambda: Request.from_packed(b"abc"),
        lambda: Request.from_packed(memoryview(array("q", [1]))),
        lambda: Request.from_packed(released_view()),
    ],
    "array": [
        lambda: media_id(numpy.array(["a"])),
        lambda: media_id(torch().zeros(2, device="meta")),
        tensor_on_a_big_endian_host,
    ],
    "embeds-array": [
        lambda: Request([], prompt_embeds=ROWS[0]),
        lambda: PromptEmbeds.from_array(ROWS, [True]),
        lambda: PromptEmbeds.from_array(ROWS, [2, 3]),
        lambda: PromptEmbeds((b"short",)),
    ],
    "plugin": [
        lambda: make_engine(producers=["no_such_module:Plugin"]),
        plugin_of_two_packages,
        lambda: plugin(name="a b"),
        lambda: plugin(name="lora"),
        lambda: plugin(extra_keys=None),
        lambda: plugin(covers="lora"),
        lambda: plugin(covers=["salt"]),
    ],
    "plugin-result": [lambda: plugin(extra_keys=lambda self, request: ["a"]).keys(Request([]))],
    "step": [
        lambda: tracker().truncate(3),
        lambda: tracker().truncate(-1),
        lambda: tracker().keys.prefix(-1),
        lambda: tracker().keys.digest_list(-1),
        lambda: tracker().extend(numpy.zeros(2**24 - 1, "uint32")),
        lambda: tracker().extend([], mm=[7]),
        lambda: tracker(producers=[]).extend([], [ITEM]),
        tracker_with_too_many_items,
        lambda: tracker(placeholder_token_ids=[7]).extend([7]),
        schema_2_keys_without_mm_hash,
    ],
    "legacy-call": [
        lambda: make_engine().legacy_keys(Request([]), 2),
        legacy_names_with_long_tags,
        lambda: lmcache_inprocess.address_of(mp_legacy_keys()),
        lambda: substitute([1], hashes=()),
        lambda: substitute([1.0]),
        lambda: substitute([1], hashes=7),
        lambda: substitute([1], hashes=["\ud800"]),
        lambda: substitute([1], offset="0"),
        lambda: drop_ins.apply_mm_hashes_to_token_ids([1], [], []),
        lambda: substitute([1], offset=-1),
        lambda: drop_ins.mm_hash_to_token_values("a", -1),
    ],
    "log-record": [
        lambda: line_with('"request_id": 1.5'),
        lambda: line_with('"timestamp": "noon"'),
        lambda: line_with('"namespace": 7'),
        lambda: from_line('{"dropped": 1}'),
    ],
    "mp-layer": [lambda: lmcache_mp.address_of(tracker().keys.for_shard(layer=0), 8)],
    "media-image": [animation, cut_image],
    "adapter-files": [lambda folder: LoRAFiles.now(folder), lora_that_is_moved],
    "adapter-changed": [lora_that_is_written],
}
