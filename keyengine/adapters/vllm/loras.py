"""From vLLM's `LoRARequest` to the LoRA that its files hold."""

import os
import secrets
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.common.portable_lora import LoRADialect
from keyengine.adapters.common.revision import cached_file
from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.lora_embeddings import always_changes_embeddings
from keyengine.adapters.vllm.releases import is_loaded_from_folder
from keyengine.errors import IdentityError, KeyEngineError, RequestError, quote
from keyengine.request.identity import LoRA


def lora_on_disk(lora_request: LoRARequest) -> LoRA:
    """Named by its files as they are now, which need not be what the engine has loaded."""
    folder = _find_folder(lora_request)
    digest = None if folder is None else LoRAFiles.now(folder).digest()
    return LoRA(lora_request.lora_name, _as_read(digest, lora_request))


class NamedLoRA(NamedTuple):
    lora: LoRA
    doubt: str | None = None  # why the name holds in this engine only


class _Load(NamedTuple):
    number: int
    path: str | None


_NO_LOAD = _Load(0, None)


class LoadedLoRAs:
    """What each of the workers' slots holds. A connector sees no load; `KeyedScheduler` may."""

    def __init__(self, *, trust_new: bool, portable: bool = False) -> None:
        self._dialect = LoRADialect("vllm", ["use_rslora"]) if portable else None
        self._watch = LoRAWatch(trust_new=trust_new)
        self._local_watch: LoRAWatch | None = None
        self._engine_mark = secrets.token_hex(16)
        self._loads: dict[int, _Load] = {}
        self._slots_used: set[int] = set()
        self._slots_kept = 0  # how many a worker is known to hold before it evicts one
        self._may_have_evicted = False

    def name_new_files_locally(self) -> None:
        """Files that may not be what was loaded still tell one use of a slot from the next."""
        self._local_watch = LoRAWatch()

    def expect_every_load(self, slots_kept: int) -> None:
        """Call before any LoRA is used, and from then on report with `loading` and `removed`."""
        self._watch = LoRAWatch()
        self._slots_kept = slots_kept

    def question(self, lora_request: LoRARequest) -> Hashable:
        """All that `name` reads of a request."""
        return (
            lora_request.lora_int_id,
            lora_request.lora_name,
            lora_request.lora_path,
            reloads(lora_request),
            _is_3d(lora_request),
            is_loaded_from_folder(lora_request),
        )

    def name(self, lora_request: LoRARequest) -> NamedLoRA:
        slot = lora_request.lora_int_id
        self._slots_used.add(slot)
        self._may_have_evicted |= len(self._slots_used) > self._slots_kept
        self._refuse_replaced_path(lora_request)
        try:
            return NamedLoRA(LoRA(lora_request.lora_name, self._digest(lora_request, self._watch)))
        except IdentityError as error:
            if self._local_watch is None or error.reason != "adapter_new":
                raise
            digest = f"{self._engine_mark}:{slot}:{self._digest(lora_request, self._local_watch)}"
            return NamedLoRA(LoRA(lora_request.lora_name, digest), str(error))

    @contextmanager
    def loading(self, lora_request: LoRARequest) -> Iterator[None]:
        """The workers are asked to load a LoRA inside this block."""
        self.will_load(lora_request)
        try:
            yield
        except BaseException:
            if reloads(lora_request):  # some ranks may have the new weights, and others the old
                self._watch.distrust(self._filling(lora_request))
            raise
        self._look_at(lora_request)  # a hub's LoRA has files only now

    def will_load(self, lora_request: LoRARequest) -> None:
        """The files are digested first, so that a write during the load shows."""
        slot = lora_request.lora_int_id
        if slot in self._slots_used and not reloads(lora_request):
            self._look_at(lora_request)  # a worker that still holds the slot reads nothing
            return
        number = self._loads.get(slot, _NO_LOAD).number
        self._loads[slot] = _Load(number, lora_request.lora_path)
        if not self._look_at(lora_request):
            self._loads[slot] = _Load(number + 1, lora_request.lora_path)
            self._look_at(lora_request)

    def removed(self, slot: int) -> None:
        """The next request for the slot fills it again."""
        self._slots_used.discard(slot)
        self._loads[slot] = _Load(self._loads.get(slot, _NO_LOAD).number + 1, None)

    def _look_at(self, lora_request: LoRARequest) -> bool:
        """Whether the slot is known to hold these files."""
        with suppress(KeyEngineError):
            self.name(lora_request)
            return True
        return False

    def _refuse_replaced_path(self, lora_request: LoRARequest) -> None:
        """Such a request casts no doubt on its slot, unless a worker could read its path again."""
        loaded = self._loads.get(lora_request.lora_int_id, _NO_LOAD).path
        may_be_read = reloads(lora_request) or self._may_have_evicted
        if loaded not in (None, lora_request.lora_path) and not may_be_read:
            raise IdentityError(
                f"the LoRA {quote(lora_request.lora_name)} was reloaded from another folder after "
                "this request named it",
                reason="adapter_changed",
            )

    def _digest(self, lora_request: LoRARequest, watch: LoRAWatch) -> str | None:
        filling = self._filling(lora_request)
        path = lora_request.lora_path
        digest: str | None
        try:
            digest = watch.follow_files(
                filling, path, lambda: _folder(lora_request), lora_request.lora_name
            )
        except RequestError as error:
            # Files that were deleted after a load that was seen cannot be read again.
            was_loaded = self._loads.get(lora_request.lora_int_id, _NO_LOAD).path == path
            is_gone = error.reason == "adapter_unreadable" and not os.path.lexists(path)
            digest = watch.digest(filling)
            if digest is None or not (was_loaded and is_gone) or reloads(lora_request):
                raise
        mark = self._dialect.mark_of(digest, lambda: _folder(lora_request)) if self._dialect else ""
        return f"{_as_read(digest, lora_request)}{mark}"

    def _filling(self, lora_request: LoRARequest) -> Hashable:
        """A slot is watched afresh after a load that was seen."""
        slot = lora_request.lora_int_id
        return slot, self._loads.get(slot, _NO_LOAD).number


def reloads(lora_request: LoRARequest) -> bool:
    return bool(getattr(lora_request, "load_inplace", False))


def _is_3d(lora_request: LoRARequest) -> bool:
    return bool(getattr(lora_request, "is_3d_lora_weight", False))


def _as_read(digest: str | None, lora_request: LoRARequest) -> str | None:
    if digest and always_changes_embeddings(lora_request, digest, lambda: _folder(lora_request)):
        digest += ":embeddings"
    return _as_fused(digest, lora_request)


def _as_fused(digest: str | None, lora_request: LoRARequest) -> str | None:
    """A request can say that the experts' weights are fused, and vLLM then reads them otherwise."""
    if digest is not None and _is_3d(lora_request):
        return f"{digest}:3d"
    return digest


def _folder(lora_request: LoRARequest) -> str:
    folder = _find_folder(lora_request)
    if folder is None:
        raise RequestError(
            f"the LoRA {quote(lora_request.lora_name)} has no folder on the scheduler's host; "
            "mount it there at the path that the workers use",
            reason="adapter_unreadable",
        )
    return folder


def _find_folder(lora_request: LoRARequest) -> str | None:
    if not is_loaded_from_folder(lora_request):
        raise IdentityError(
            f"the LoRA {quote(lora_request.lora_name)} is not loaded from its folder, so its "
            "weights cannot be digested; load it from a PEFT folder",
            reason="adapter_not_in_files",
        )
    path = os.path.expanduser(lora_request.lora_path)
    if os.path.isdir(path):
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    if os.path.isabs(path):
        return None
    # vLLM takes any other path for a repository's name, and downloads it to the hub's cache.
    config_file = cached_file(path, "adapter_config.json")
    return None if config_file is None else str(config_file.parent)
