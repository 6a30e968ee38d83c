"""`generate`, resumed from the longest prefix that a store holds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from keyengine.adapters.common.bypass import Bypasses
from keyengine.adapters.common.checks import (
    Checker,
    Source,
    suspect_entry,
    valid_rate,
    valid_tolerance,
)
from keyengine.adapters.common.weights_watch import WeightsWatch
from keyengine.adapters.transformers import chunks, support, tiles, weights
from keyengine.adapters.transformers.checked_hits import Call, Start, check_hit
from keyengine.adapters.transformers.foreign_code import check_code
from keyengine.adapters.transformers.inputs import (
    IDENTITY,
    MODEL_INPUTS,
    active_lora,
    present,
    read_inputs,
)
from keyengine.adapters.transformers.lora import LoadedLoRAs
from keyengine.adapters.transformers.self_test import check_resuming
from keyengine.adapters.transformers.settings import ModelStamp, model_stamp, to_config, waived_in
from keyengine.config import ConfigSource, read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import (
    ConfigError,
    IdentityError,
    KeyEngineError,
    RequestError,
    StoreError,
    quote,
)
from keyengine.key import SCHEMA, end_of
from keyengine.producers.base import Producer
from keyengine.request import Request
from keyengine.stores.base import Store
from keyengine.tracker import Tracker


class Generation(NamedTuple):
    output: Any  # what the model's own generate returns
    hit_tokens: int = 0  # the prompt tokens whose KV came from the store
    bypass: str | None = None  # the reason, if the call went without the cache


class PrefixCache:
    """Generates with `model`, and keeps its KV in `store`. It is for one thread at a time.

    The namespace comes from the model, and `settings` adds to it. `check_rate` is the share of
    hits that are compared with a recomputed token, and `check_tolerance` the distance that passes.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        settings: "ConfigSource | None" = None,
        *,
        plugins: Sequence[Producer] = (),
        check_rate: float = 0.0,
        check_tolerance: float | None = None,
    ) -> None:
        rate = valid_rate("check_rate", check_rate)
        tolerance = valid_tolerance("check_tolerance", check_tolerance)
        self._checker = Checker(rate, tolerance=tolerance) if rate else None
        if not isinstance(store, Store):
            raise ConfigError(f"the store is {quote(store)}; pass open_store(url)")
        self._model = model
        self._store = store
        self._plugins = plugins
        self._base = weights.unwrapped(model)
        support.check_model(self._base)
        self._stated = {} if settings is None else read_settings(settings)
        self._loras = LoadedLoRAs()
        self._bypasses = Bypasses()
        self._waived = waived_in(self._stated)
        # The self-test's refusal or None, for the present weights, by whether it ran on embeddings.
        self._verdicts: dict[bool, str | None] = {}
        try:
            self._first_stamp = model_stamp(self._base, self._waived)
            self._weights = WeightsWatch(self._first_stamp, self._engine_for)
        except RequestError as error:
            raise ConfigError(f"the model's weights cannot be read: {error}") from None
        try:
            check_code(model, self._waived)
            self._loras.check(model)
        except IdentityError:
            return  # Calls run cold for now. The first that need not will run the self-test.
        if refusal := self._self_test(from_embeds=False):
            raise ConfigError(refusal)

    @property
    def engine(self) -> KeyEngine:
        """The engine for the weights as the last call found them."""
        return self._weights.engine

    @property
    def bypasses(self) -> dict[str, int]:
        """How often the cache could not be read or written, by reason."""
        return self._bypasses.counts

    @property
    def checks(self) -> dict[str, int]:
        """How many hits were checked, by result: "passed" or "failed"."""
        return {} if self._checker is None else dict(self._checker.counts)

    def generate(self, inputs: Mapping[str, Any], /, **options: Any) -> Generation:
        """As `model.generate(**inputs, **options)`.

        Either may also hold `mm`, `cache_salt`, `tags` and `extra`, as `Request` takes them.
        """
        arguments = present(inputs) | options
        identity = {name: arguments.pop(name) for name in IDENTITY if name in arguments}
        tensors = present({name: arguments.pop(name, None) for name in MODEL_INPUTS})
        checker = self._checker
        try:
            support.check_call(self._model, tensors, arguments, self._waived)
            check_code(self._model, self._waived)
            request, found = read_inputs(tensors | identity, self._model, self._loras)
            self._weights.follow(model_stamp(self._base, self._waived))
            if refusal := self._self_test(from_embeds="inputs_embeds" in tensors):
                raise IdentityError(refusal, reason="unsupported_model")
            tracker = self.engine.track(request)
            if checker and (distrust := checker.refusal(self._source, tracker.keys)):
                raise distrust
        except KeyEngineError as error:
            return self._run_cold(tensors, arguments, error)
        spans = self._spans(tracker)
        loaded = self._load(spans)
        cached = end_of([spans[name] for name in loaded])
        # The last token has to run, or there would be no logits to sample from.
        hit = tiles.resume_point(found, max(0, min(cached, tracker.token_count - 1)))
        start = Start(list(loaded.values()), hit, hit)
        if checker and hit and checker.samples(checker.draw(), SCHEMA):
            call = Call(self._model, tensors, arguments, found)
            checked = check_hit(checker, self._source, call, tracker, start.kv)
            if checked is None:
                return self._run_cold(tensors, arguments, suspect_entry())
            start = checked
        cache = chunks.restore(self._base, start.kv, start.tokens)
        arguments[support.cache_argument(self._base)] = cache
        output = self._model.generate(
            **tiles.without_cached_tiles(tensors, found, start.tokens), **arguments
        )
        sequence = getattr(output, "sequences", output)[0]
        reply = sequence[tensors["input_ids"].shape[1] if "input_ids" in tensors else 0 :]
        # A reply that holds a placeholder has no keys; the prompt's still stand.
        with suppress(RequestError):
            tracker.extend(reply[: cache.get_seq_length() - tracker.token_count].tolist())
        spans |= self._spans(tracker)
        computed = {name: span for name, span in spans.items() if name not in loaded}
        if computed and self._is_unchanged(tensors, request):
            self._save(cache, computed)
        return Generation(output, start.hit_tokens)

    @property
    def _source(self) -> Source:
        return Source(self.engine.namespace_id, SCHEMA)

    def _run_cold(
        self, tensors: Mapping[str, Any], arguments: Mapping[str, Any], cause: KeyEngineError
    ) -> Generation:
        self._bypasses.record(cause)
        return Generation(self._model.generate(**tensors, **arguments), bypass=cause.reason)

    def _self_test(self, *, from_embeds: bool) -> str | None:
        if from_embeds not in self._verdicts:
            try:
                support.check_model(self._base)
                check_resuming(self._base, from_embeds=from_embeds)
            except ConfigError as error:
                self._verdicts[from_embeds] = str(error)
            else:
                self._verdicts[from_embeds] = None
        return self._verdicts[from_embeds]

    def _is_unchanged(self, inputs: Mapping[str, Any], request: Request) -> bool:
        """A logits processor or a streamer may have changed the model while it ran."""
        try:
            check_code(self._model, self._waived)
            lora = active_lora(inputs, request, self._model, self._loras)
            stamp = model_stamp(self._base, self._waived)
            if lora != request.lora or stamp != self._weights.version:
                raise IdentityError(
                    "the model changed while it generated, so its KV is not stored",
                    reason="modified_model",
                )
        except KeyEngineError as error:
            self._bypasses.record(error)
            return False
        return True

    def _engine_for(self, stamp: ModelStamp) -> KeyEngine:
        self._verdicts.clear()
        has_changed = stamp.weights != self._first_stamp.weights
        config = to_config(self._base, self._stated, has_changed=has_changed)
        return KeyEngine(config, plugins=self._plugins)

    def _spans(self, tracker: Tracker) -> dict[str, tuple[int, int]]:
        keys = tracker.keys
        return dict(zip(self.engine.stored_names(keys), keys.spans, strict=True))

    def _load(self, names: Mapping[str, object]) -> dict[str, chunks.KV]:
        """The leading chunks that the store holds whole."""
        loaded = {}
        try:
            for name in names:
                if (payload := self._store.get(name)) is None:
                    break
                loaded[name] = chunks.decode_chunk(name, payload)
        except StoreError as error:
            self._bypasses.record(error)
        return loaded

    def _save(self, cache: Any, spans: Mapping[str, tuple[int, int]]) -> None:
        kv = chunks.kv_of(cache)
        try:
            for name, (start, end) in spans.items():
                if end <= cache.get_seq_length():
                    self._store.put(name, chunks.encode_chunk(name, kv, start, end))
        except StoreError as error:
            self._bypasses.record(error)
