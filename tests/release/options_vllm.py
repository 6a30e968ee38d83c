"""The connector options `keyengine.*`: what each does, and what happens without it."""

import contextlib
import time
from pathlib import Path

from engines.vllm.builders import build_config, build_request, lora_request, write_adapter
from keyengine import Config, Request
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.logs import read_log
from release import names
from release.names_vllm import fixed_host
from support import wait_until

CASES = {
    "none": {},
    "keyengine.config, a table": {"keyengine.config": {"chunk_size": 64}},
    "keyengine.config, a file": {"keyengine.config": "given.toml"},
    "keyengine.write_config": {"keyengine.write_config": "written.toml"},
    "keyengine.request_log": {"keyengine.request_log": "requests.jsonl"},
    "keyengine.weight_version_file": {"keyengine.weight_version_file": "version"},
    "keyengine.trust_new_adapters": {"keyengine.trust_new_adapters": True},
}


def observe(case):
    with fixed_host():
        names.write_files(".", {"given.toml": "chunk_size = 32", "version": "7\n"})
        vllm_config = build_config(names.MODEL, options=CASES[case])
        with contextlib.closing(VLLMAdapter(vllm_config)) as adapter:
            config = adapter.engine.config
            keys = adapter.track(build_request(Request(range(3)), request_id="one"))
            keys.start()
            keys.finish()
            caches_a_new_lora = _caches_a_new_lora(adapter)
        written = Path("written.toml")
        return {
            "chunk_size": config.chunk_size,
            "weight_version": config.namespace.get("weight_version"),
            "writes the config": written.exists() and Config.load(written) == config,
            "logged": _logged(Path("requests.jsonl")),
            "caches a new LoRA": caches_a_new_lora,
        }


def _caches_a_new_lora(adapter):
    started = time.time_ns()

    def is_written_after_the_start():
        """File times lag behind the clock."""
        folder = write_adapter("new", "weights")
        return all(path.stat().st_ctime_ns > started for path in folder.iterdir())

    wait_until(is_written_after_the_start, "the file times to pass the start")
    built = build_request(Request(range(3)), lora=lora_request("new", "new"))
    return bool(adapter.track(built).start().writes)


def _logged(path):
    if not path.exists():
        return None
    with path.open("rb") as stream:
        return [[entry.request_id, entry.request.tokens.tolist()] for entry in read_log(stream)]


def record():
    return {case: observe(case) for case in CASES}
