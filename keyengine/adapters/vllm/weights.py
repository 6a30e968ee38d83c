"""The weights that a vLLM engine has loaded, and those that made the KV in its own prefix cache."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from msgspec import Struct

from keyengine.adapters.common.weights_watch import WeightsState, WeightsWatch, with_weight_version
from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.lora_names import LoRANames
from keyengine.adapters.vllm.loras import LoadedLoRAs, NamedLoRA, reloads
from keyengine.adapters.vllm.options import Options, read_weight_version
from keyengine.adapters.vllm.publisher import Publisher
from keyengine.adapters.vllm.releases import Release
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.legacy.phases import PhasePolicy
from keyengine.request.identity import LoRA


class Weights(Struct, frozen=True):
    """What computes one request's KV."""

    engine: KeyEngine
    version: str | None
    updates: int  # tells a version from itself, if others were loaded in between
    lora: LoRA | None
    doubt: str | None = None  # why the LoRA's name holds in this engine only

    def check_shareable(self) -> None:
        if self.doubt is not None:
            raise IdentityError(self.doubt, reason="adapter_new")


class LoadedWeights:
    def __init__(self, engine: KeyEngine, options: Options, publisher: Publisher | None) -> None:
        self._publisher = publisher
        self._lora_names = None if publisher is None else LoRANames(publisher)
        self._trusts_loads = False
        self._version_file = options.weight_version_file
        self._keys_hold_versions = PhasePolicy.of(engine).uses_schema_2
        self.loras = LoadedLoRAs(
            trust_new=options.trust_new_adapters, portable=engine.config.portable
        )
        self._answers: dict[Hashable, Weights | KeyEngineError] | None = None
        self._watch: WeightsWatch[str | None] = WeightsWatch(
            None, lambda version: with_weight_version(engine, version)
        )

    @property
    def engine(self) -> KeyEngine:
        """The engine for the weights that were last named."""
        self.follow_version_file()
        return self._watch.engine

    @property
    def last_engine(self) -> KeyEngine:
        """As `engine`, but as the version file was when it was last read."""
        return self._watch.engine

    @property
    def version(self) -> str | None:
        """Of the weights that were last named."""
        self.follow_version_file()
        return self._watch.version

    def set_version(self, version: str | None) -> None:
        watch = self._watch
        updates_and_state = watch.updates, watch.state
        try:
            if version is not None and self._keys_hold_versions:
                watch.follow(version)
            else:
                watch.lose()
        finally:
            if self._publisher is not None and updates_and_state != (watch.updates, watch.state):
                self._publisher.name_weights(version if watch.state is WeightsState.NAMED else None)

    def expect_every_load(self, slots_kept: int) -> None:
        """From now on a load that is reported decides what a slot holds."""
        self.loras.expect_every_load(slots_kept)
        self._trusts_loads = True

    @contextmanager
    def loading(self, lora_request: LoRARequest) -> Iterator[None]:
        """The workers are asked to load a LoRA inside this block."""
        names = self._lora_names
        try:
            with self.loras.loading(lora_request) if self._trusts_loads else nullcontext():
                yield
        except BaseException:
            if names is not None and reloads(lora_request):
                names.doubt(lora_request.lora_int_id)
            raise
        if names is not None:
            names.will_be_present(lora_request)
            with suppress(KeyEngineError):
                self._name_lora(lora_request)

    def removed(self, slot: int) -> None:
        if self._trusts_loads:
            self.loras.removed(slot)
        if self._lora_names is not None:
            self._lora_names.removed(slot)

    def identify(self, lora_request: LoRARequest | None) -> Weights:
        """Raises unless the model's weights and the LoRA's are both certain."""
        answers = self._answers
        if answers is None:
            if self._version_file is not None:
                self.follow_version_file()
            return self._identify(lora_request)
        question = None if lora_request is None else self.loras.question(lora_request)
        if question not in answers:
            try:
                answers[question] = self._identify(lora_request)
            except KeyEngineError as error:
                answers[question] = error
        answer = answers[question]
        if isinstance(answer, KeyEngineError):
            raise answer.with_traceback(None)
        return answer

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Inside, each file is looked at once, and all who ask get the same answer."""
        if self._answers is not None:  # the scheduler's step holds its connector's
            yield
            return
        self.follow_version_file()
        self._answers = {}
        try:
            yield
        finally:
            self._answers = None

    def _identify(self, lora_request: LoRARequest | None) -> Weights:
        watch = self._watch
        if watch.state is not WeightsState.NAMED:
            raise IdentityError(
                "no weight version names the weights that are loaded; write one to "
                "keyengine.weight_version_file when the update is done",
                reason="weights_unknown",
            )
        if lora_request is None:
            return Weights(watch.engine, watch.version, watch.updates, None)
        return Weights(watch.engine, watch.version, watch.updates, *self._name_lora(lora_request))

    def _name_lora(self, lora_request: LoRARequest) -> NamedLoRA:
        if self._lora_names is None:
            return self.loras.name(lora_request)
        shared_digest = None
        try:
            named = self.loras.name(lora_request)
            if named.doubt is None:
                shared_digest = named.lora.digest
            return named
        finally:
            self._lora_names.note(lora_request, shared_digest)

    def follow_version_file(self) -> None:
        if self._version_file is not None and self._answers is None:
            self.set_version(read_weight_version(self._version_file))


def weights_changed() -> IdentityError:
    return IdentityError(
        "the weights changed while the request ran, so its KV is of no one version",
        reason="weights_changed",
    )


class PrefixCacheOrigins:
    """For each name under which vLLM's own prefix cache files KV, the weights that made that KV."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self._origins: defaultdict[Hashable, set[Hashable]] = defaultdict(set)

    def note(self, lora_request: LoRARequest | None, weights: Weights | None) -> None:
        """A request computes KV with `weights`. None stands for weights that are not known."""
        origins = self._origins[self._name(lora_request)]
        if len(origins) < 2:  # two already mean that it is mixed
            origins.add(None if weights is None else (weights.version, weights.lora))

    def is_mixed(self, lora_request: LoRARequest | None) -> bool:
        """Whether the prefix cache may give such a request the KV of different weights."""
        return len(self._origins.get(self._name(lora_request), ())) > 1

    def clear(self) -> None:
        self._origins.clear()

    def _name(self, lora_request: LoRARequest | None) -> Hashable:
        if lora_request is None:
            return None
        if self._release.prefix_cache_knows_lora_paths:
            return lora_request.lora_name, lora_request.lora_path
        return lora_request.lora_name
