"""The plugin hits wherever SGLang alone does, whatever names a backend takes."""

import dataclasses
import importlib
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache import storage
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, PoolTransfer
from sglang.srt.mem_cache.storage.kvcr.host_layout import block_key
from sglang.srt.mem_cache.storage.kvcr.kvcr_store import KVCRStore
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore
from sglang.srt.mem_cache.utils import get_hash_str

from engines.sglang.builders import make_req
from engines.sglang.server import PAGE, stored
from keyengine import Request
from keyengine.adapters.sglang import backend_names
from keyengine.adapters.sglang.backend_names import BackendNames
from keyengine.adapters.sglang.storage import KeyedStorage, PageNames
from support import make_engine

TEXT = list(range(1, 44))
KEYS = make_engine(chunk_size=1).keys(Request([1, 2]))
ONE_RANK = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "model")


# A file's name has 255 bytes, of which the backend's suffix takes 24 beside the model's name. A
# key's text takes 112, or 135 with a salt, and SGLang's own name 64.
@pytest.mark.parametrize(
    ("backend", "model", "keeps_text"),
    [
        ("file", "m" * 96, [True, True]),
        ("file", "m" * 97, [True, False]),
        ("file", "é" * 49, [True, False]),
        ("file", "m" * 119, [True, False]),
        ("file", "m" * 120, [False, False]),
        ("file", "m" * 167, [False, False]),
        ("fast_file", "m" * 35, [True, True]),
        ("fast_file", "m" * 106, [False, False]),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, str) and len(value) > 9 else None,
)
def test_a_name_is_shortened_only_where_it_does_not_fit(
    start, tmp_path, backend, model, keeps_text
):
    salts = [None, "acme"]
    for expected in (0, 40):
        server = start(hicache_storage_backend=backend, served_model_name=model)
        hits = [server.serve(make_req(TEXT, cache_salt=salt), salt) for salt in salts]
        assert hits == [expected] * 2
    engine = server.cache.key_engine
    texts = [engine.keys(Request(TEXT, cache_salt=salt)).texts()[0] for salt in salts]
    files = stored(tmp_path)
    assert [any(file.startswith(text) for file in files) for text in texts] == keeps_text


def test_there_is_room_for_the_suffix_of_a_further_pool(start):
    server, req = start(served_model_name="m" * 119), make_req(TEXT[:9])
    controller = server.cache.cache_controller
    backend, [page] = controller.storage_backend, get_hash_str(req.origin_input_ids[:8], None, PAGE)
    backend.register_mem_host_pool_v2(controller.storage_host_pool, PoolName.SWA)
    server.serve(req)
    window = [PoolTransfer(PoolName.SWA, torch.arange(PAGE), keys=[page])]
    assert backend.batch_set_v2(window) == {PoolName.SWA: [True]}
    assert backend.batch_exists_v2([page], window).kv_hit_pages == 1


def without_library(backend_class):
    return backend_class.__new__(backend_class)


def test_kvcr_takes_the_names_and_a_page_without_a_key_is_a_miss():
    backend, pages = without_library(KVCRStore), PageNames(2)
    backend.batch_exists = lambda names, _: {block_key(name, "space", "kv") for name in names}
    pages.note(zip("ab", KEYS, strict=True))
    keyed = KeyedStorage(backend, pages, BackendNames(backend, ONE_RANK))
    assert len(keyed.batch_exists(["a", "b", "c"])) == 3
    assert keyed.batch_set_v1(["a", "c"], None) == [False, False]


@pytest.mark.parametrize(
    ("is_zero_copy", "pools", "ending"),
    [(False, (), ""), (True, (), "_k"), (True, (PoolName.KV, PoolName.SWA), "_swa_k")],
)
def test_nixl_gets_a_keys_text_for_as_long_as_its_files_take_it(
    monkeypatch, is_zero_copy, pools, ending
):
    library = dict.fromkeys(("nixl_agent", "nixl_agent_config", "nixlBind"))
    monkeypatch.setitem(sys.modules, "nixl._api", SimpleNamespace(**library))
    module = importlib.import_module(f"{storage.__name__}.nixl.hicache_nixl")
    backend = without_library(module.HiCacheNixl)
    backend.file_manager = object()
    backend.is_mla_model = False
    backend.is_zero_copy = is_zero_copy
    backend.registered_pools = dict.fromkeys(pools, SimpleNamespace(v_buffer=None))
    text = str(KEYS[0])
    backend.config_suffix = "m" * (255 - len(text) - len(ending))
    assert BackendNames(backend, ONE_RANK)([text]) == [text]
    backend.config_suffix += "m"
    assert len(*BackendNames(backend, ONE_RANK)([text])) == 64


def test_a_backend_that_names_only_the_rank_gets_the_count_of_ranks():
    def name(backend_class=MooncakeStore, **config):
        spell = BackendNames(
            without_library(backend_class), dataclasses.replace(ONE_RANK, **config)
        )
        return spell(KEYS.texts())[0]

    assert name() == name(tp_size=2, is_mla_model=True) == str(KEYS[0])
    assert len({name(), name(tp_size=2), name(tp_size=4), name(attn_cp_size=2)}) == 4
    split = {"tp_lcm_size": 4, "should_split_heads": True}
    assert name(tp_size=2, **split) == name(**split) == name(tp_size=4)
    assert name(KVCRStore, tp_size=2) == name(KVCRStore)


def test_the_backends_that_are_told_apart_by_name_exist():
    files = [*Path(storage.__file__).parent.rglob("*.py")]
    files.append(Path(pkgutil.resolve_name(HiCacheStorageConfig.__module__).__file__))
    source = "".join(file.read_text() for file in files)
    named = {*backend_names._NAME_THEIR_SHARE, "HiCacheFastFile"}
    assert [name for name in named if f"class {name}(" not in source] == []
