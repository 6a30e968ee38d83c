"""An engine's MP servers, and LMCache's clients for them.

With several, each serves the ranks of one node, and numbers them from 0. So each has a layout of
its own: otherwise two servers would give different ranks' KV one name.
"""

from typing import Any

import zmq
from msgspec.structs import replace

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.mp_clients import connected, start_heartbeats
from keyengine.adapters.lmcache.mp_handshake import AUTOSTART, check_server_release
from keyengine.config import Config
from keyengine.errors import ConfigError
from keyengine.schema.v2 import layout_id

LAZY_OFFLOAD = "lmcache.mp.lazy_offload"
_SERVER = "server"
_NO_AUTOSTART = {AUTOSTART: False}


class Servers:
    def __init__(self, vllm_config: Any, alignment: int) -> None:
        self._config = vllm_config
        self._alignment = alignment
        self._parallel = vllm_config.parallel_config
        self._ranks_are_copies = stock.mla_only(vllm_config.model_config)
        self.urls = _urls(vllm_config.kv_transfer_config)
        self._checked: set[int] = set()
        if len(self.urls) > 1:
            self._check_split()
        ranks_on_each = self._parallel.world_size // len(self.urls)
        self.own_number: int = self._parallel.rank // ranks_on_each
        self.is_first_on_its_server: bool = self._parallel.rank % ranks_on_each == 0

    @property
    def layout(self) -> dict[str, Any]:
        """The entries of the first server's layout."""
        if len(self.urls) == 1 or self._ranks_are_copies:
            return {}
        return {"servers": len(self.urls), _SERVER: 0}

    def config_of(self, config: Config, number: int) -> Config:
        """The config that names one server's entries, given the first server's."""
        if not self.layout:
            return config
        return replace(config, layout={**config.layout, _SERVER: number})

    def names_on(self, config: Config, number: int) -> "ModelNames":
        return ModelNames(layout_id(config), layout_id(self.config_of(config, number)))

    def further_configs(self, config: Config) -> dict[str, Config]:
        """By suffix: beside `resolved.toml`, the second server's is `resolved.1.toml`."""
        numbers = range(1, len(self.urls)) if self.layout else ()
        return {f".{number}": self.config_of(config, number) for number in numbers}

    def lookup_client(self, number: int, *, alone: bool = False) -> Any:
        client = connected(
            lambda: stock.LMCacheMPSchedulerAdapter(
                [self._checked_url(number)], **self._arguments(alone)
            )
        )
        start_heartbeats(client)
        return client

    def transfer_client(self, *, alone: bool = False) -> Any:
        """One for this rank's server. With `alone`, it stands for an engine with no other rank."""
        return connected(
            lambda: stock.LMCacheMPWorkerAdapter(
                self._checked_url(self.own_number), **self._arguments(alone)
            )
        )

    def _checked_url(self, number: int) -> str:
        if number not in self._checked:
            options = self._config.kv_transfer_config.kv_connector_extra_config
            check_server_release(self.urls[number], options)
            self._checked.add(number)
        return self.urls[number]

    def _arguments(self, alone: bool) -> dict[str, Any]:
        """The client starts under the model name that LMCache's own connector would use."""
        parallel = self._parallel
        options = self._config.kv_transfer_config.kv_connector_extra_config
        ranks = stock.ParallelStrategy(
            mla_only=self._ranks_are_copies,
            vllm_world_size=1 if alone else parallel.world_size,
            vllm_worker_id=0 if alone else parallel.rank,
            tp_size=1 if alone else parallel.tensor_parallel_size,
            pp_size=1 if alone else parallel.pipeline_parallel_size,
            n_servers=1 if alone else len(self.urls),
        )
        arguments = {
            "context": zmq.Context.instance(),
            "model_name": self._config.model_config.model,
            "vllm_block_size": self._alignment,
            # The scheduler's side defers the stores, and to a client they are like any other.
            "extra_config": {**options, LAZY_OFFLOAD: False, **(_NO_AUTOSTART if alone else {})},
            "parallel_strategy": ranks,
        }
        if stock.release().negotiates_chunk_size:
            arguments["required_chunk_alignment"] = self._alignment
        return arguments

    def _check_split(self) -> None:
        parallel = self._parallel
        count = len(self.urls)
        option = self._config.kv_transfer_config.get_from_extra_config
        faults = {
            "names a server twice": len(set(self.urls)) < count,
            f"does not divide {parallel.world_size} rank(s) evenly": parallel.world_size % count,
            "does not go with pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "does not go with data parallelism": parallel.data_parallel_size > 1,
            "does not go with lmcache.mp.autostart": option(AUTOSTART, False),
        }
        for fault in filter(faults.get, faults):
            raise ConfigError(
                f"lmcache.mp.server_urls has {count} entries, and {fault}; give one server, or "
                "one for each node of a tensor-parallel engine",
                reason="lmcache_mode",
            )


class ModelNames:
    """Turns a model name of the first server's into that of one server. A legacy name stays."""

    def __init__(self, first_layout: str | None, layout: str | None) -> None:
        self._first_ending = f".{first_layout}"
        self._ending = f".{layout}"

    def of(self, model: str) -> str:
        if not model.endswith(self._first_ending):
            return model
        return model.removesuffix(self._first_ending) + self._ending


def _urls(transfer_config: Any) -> list[str]:
    option = transfer_config.get_from_extra_config
    host = option("lmcache.mp.host", "tcp://localhost")
    port = option("lmcache.mp.port", 5555)
    listed = option("lmcache.mp.server_urls", None) or f"{host}:{port}"
    urls = [url.strip() for url in (listed.split(",") if isinstance(listed, str) else listed)]
    if not any(urls):
        raise ConfigError(
            "lmcache.mp.server_urls names no server; give an address such as tcp://127.0.0.1:5555",
            reason="lmcache_mode",
        )
    return [url if "://" in url else f"tcp://{url}" for url in urls if url]
