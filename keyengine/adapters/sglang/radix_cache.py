"""SGLang's own radix cache, with its storage backend under our keys. This module imports SGLang."""

from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from keyengine.adapters.sglang.backend_names import BackendNames
from keyengine.adapters.sglang.namer import Namer
from keyengine.adapters.sglang.storage import KeyedStorage
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError


class KeyedRadixCache(UnifiedRadixCache):
    namer: Namer | None = None  # SGLang resets the cache while it is still being built

    def name_pages_with(self, namer: Namer) -> None:
        self.namer = namer
        self._wrap_backend()

    @property
    def key_engine(self) -> KeyEngine:
        assert self.namer is not None
        return self.namer.engine

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went without storage, by reason."""
        return self.namer.bypasses.counts if self.namer else {}

    def match_prefix(self, params: Any) -> Any:
        if self.namer is not None and params.req is not None:
            before = params.req.extra_key
            self.namer.note(params.req)
            if params.req.extra_key != before:
                params.key.extra_key = params.req.extra_key
        return super().match_prefix(params)

    def checkpoint_into_tree(self, req: Any, **options: Any) -> None:
        if self.namer is not None:
            self.namer.note(req)
        super().checkpoint_into_tree(req, **options)

    def reset(self) -> None:
        super().reset()
        if self.namer is not None:
            self.namer.after_flush()

    def attach_storage_backend(self, *arguments: Any, **options: Any) -> Any:
        result = super().attach_storage_backend(*arguments, **options)
        self._wrap_backend()
        return result

    def _wrap_backend(self) -> None:
        controller = self.cache_controller
        backend = controller.storage_backend
        if self.namer is None or backend is None or isinstance(backend, KeyedStorage):
            return
        if backend.publishes_kv_events:
            raise ConfigError(
                f"the storage backend {type(backend).__name__} publishes KV events under SGLang's "
                "own hashes; choose another, or drop --radix-cache-backend keyengine"
            )
        spell = BackendNames(backend, controller.storage_config)
        controller.storage_backend = KeyedStorage(backend, self.namer.pages, spell)
