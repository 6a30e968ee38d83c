"""What every adapter's portable namespace must do. A subclass says how its engine starts."""

import json
from typing import ClassVar

import pytest

from adapters.portable.vectors import (
    CHUNK,
    COMMIT,
    LLAMA,
    MODEL,
    TEXT,
    VECTORS,
    digests,
    pinned_engine,
)
from keyengine import ConfigError, KeyEngine, LoRA, Media, adapter_digest
from release import names

NAMED = {"model": MODEL, "revision": COMMIT}
PORTABLE = {"portable": True, "chunk_size": CHUNK}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
WITH_BASE = YARN | {"rope_theta": 10000.0}
# Its class keeps num_hidden_layers as n_layer.
GPT2 = {
    "architectures": ["GPT2LMHeadModel"],
    "model_type": "gpt2",
    "n_embd": 256,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 2048,
    "torch_dtype": "bfloat16",
}
# The vector that each override of the plain model must reach.
SHARED_OVERRIDES = [
    ("llama", {"rms_norm_eps": LLAMA["rms_norm_eps"], "use_cache": False}),
    ("yarn", {"rope_parameters": WITH_BASE}),
    ("yarn", {"rope_scaling": WITH_BASE | {"factor": 4.0}}),
    ("another base", {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}}),
    ("another epsilon", {"rms_norm_eps": 0.001}),
]
# Engines may read these in different ways, so each keeps the result to itself.
OWN_OVERRIDES = [
    {"rope_theta": 500000.0},
    {"rope_parameters": WITH_BASE | {"attention_factor": 1.5}},
    {"rope_parameters": WITH_BASE | {"truncate": False}},
    {"attention_bias": True},
    {"a_new_field": 0},
]


class Suite:
    name: ClassVar[str]
    own_overrides: ClassVar = OWN_OVERRIDES
    cannot_run: ClassVar = ()  # vectors
    own_vectors: ClassVar = ()  # those that it is not sure to compute as the others do
    own_loras: ClassVar = ()  # options of PEFT that it is not sure to apply
    # Arguments of `start`: those that change the KV, and those that change none.
    changes: ClassVar = ()
    harmless: ClassVar = ()

    def start(self, source, settings, overrides=None, **own):
        """The `KeyEngine` that the adapter makes for a folder or a repository's name."""
        raise NotImplementedError

    def keys(self, source, settings, request, lora=None):
        """The keys of the engine's own form of `request`, with the LoRA in the folder `lora`."""
        raise NotImplementedError

    def write_lora(self, folder, source, seed=0, **options):
        settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["k_proj"]}
        files = {"adapter_config.json": settings | options, "adapter_model.safetensors": str(seed)}
        return names.write_files(folder, files)

    @pytest.fixture
    def copy_of(self, tmp_path_factory):
        def write(config):
            return names.write_files(tmp_path_factory.mktemp("model"), {"config.json": config})

        return write

    @pytest.fixture
    def folder(self, copy_of):
        return copy_of(LLAMA)

    @pytest.fixture
    def snapshot(self):
        """The model's folder in an offline hub cache."""
        hub = pytest.importorskip("huggingface_hub")
        with names.hub_cache({MODEL: LLAMA}):
            yield hub.try_to_load_from_cache(MODEL, "config.json").removesuffix("/config.json")

    def text_digests(self, source, settings=NAMED, overrides=None, **own):
        return digests(self.start(source, PORTABLE | settings, overrides, **own).keys(TEXT))

    # Must match

    @pytest.mark.parametrize("vector", VECTORS)
    def test_a_named_folder_has_the_pinned_namespace(self, copy_of, vector):
        if vector in self.cannot_run:
            pytest.skip(f"{self.name} cannot run this model")
        case = VECTORS[vector]
        engine = self.start(copy_of(case["config_json"]), PORTABLE | NAMED)
        if vector in self.own_vectors:
            assert engine.config.namespace["engine"] == self.name
        else:
            names.assert_same(engine.config.namespace, case["namespace"])
            assert digests(engine.keys(TEXT)) == case["digests"]

    def test_so_has_a_hub_model_by_its_name_or_its_folder(self, snapshot):
        for source in (MODEL, snapshot):
            assert self.text_digests(source, {}) == VECTORS["llama"]["digests"]

    @pytest.mark.parametrize(("vector", "overrides"), SHARED_OVERRIDES)
    def test_an_override_that_all_engines_read_alike_is_shared(self, folder, vector, overrides):
        assert self.text_digests(folder, overrides=overrides) == VECTORS[vector]["digests"]

    def test_text_salts_and_loras_have_the_pinned_keys(self, folder, tmp_path):
        first, second = (self.write_lora(tmp_path / str(seed), folder, seed) for seed in (1, 2))
        salted = TEXT.replace(cache_salt="acme")
        found = set()
        for request, lora in [(TEXT, None), (salted, None), (salted, first), (salted, second)]:
            expected = request.replace(lora=lora and LoRA(digest=adapter_digest(lora)))
            ours = digests(self.keys(folder, PORTABLE | NAMED, request, lora))
            assert ours == digests(pinned_engine().keys(expected))
            found.add(ours[0])
        assert len(found) == 4

    def test_harmless_settings_change_nothing(self, folder):
        for own in self.harmless:
            assert self.text_digests(folder, **own) == VECTORS["llama"]["digests"], own

    def test_its_own_config_is_taken_back(self, folder):
        config = self.start(folder, PORTABLE | NAMED).config
        stated = {name: getattr(config, name) for name in ("namespace", "producer")}
        assert self.start(folder, PORTABLE | NAMED | stated).config == config

    # Must differ

    def test_each_change_parts_it_from_all_but_its_like(self, folder):
        changes = [*({"overrides": each} for each in self.own_overrides), *self.changes]
        seen = {case["digests"][0]: name for name, case in VECTORS.items()}
        for change in changes:
            engine = self.start(folder, PORTABLE | NAMED, **change)
            assert seen.setdefault(digests(engine.keys(TEXT))[0], change) is change
            # No other engine can have this entry, whatever it calls its own settings.
            assert engine.config.namespace["engine"] == self.name, change
        assert self.start(folder, PORTABLE | NAMED, **changes[-1]).config == engine.config

    @pytest.mark.parametrize(
        "stated",
        [{"model": "org/other"}, {"revision": "v2"}, {"namespace": {"weight_version": "2"}}],
    )
    def test_what_the_operator_states_parts_all_engines_alike(self, folder, stated):
        found = self.text_digests(folder, NAMED | stated)
        assert found == digests(pinned_engine(**stated).keys(TEXT)) != VECTORS["llama"]["digests"]

    def test_so_does_the_dtype(self, folder):
        expected = digests(pinned_engine(kv_dtype="float16").keys(TEXT))
        assert self.text_digests(folder, dtype="float16") == expected != VECTORS["llama"]["digests"]

    def test_an_edited_config_file_counts_under_the_same_revision(self, copy_of):
        edited = copy_of(LLAMA | {"attention_bias": True})
        assert self.text_digests(edited) != VECTORS["llama"]["digests"]

    def test_an_override_under_a_field_s_other_name_counts(self, copy_of):
        folder = copy_of(GPT2)
        plain, cut = (
            self.text_digests(folder, overrides=each) for each in (None, {"num_hidden_layers": 1})
        )
        assert plain != cut

    def test_an_override_that_may_drop_a_table_s_entries_counts(self, copy_of):
        folder = copy_of(LLAMA | {"mixer_config": {"heads": 2, "scale": 0.5}})
        overrides = [None, {"mixer_config": {"heads": 2}}, {"mixer_config": {}}]
        assert len({self.text_digests(folder, overrides=each)[0] for each in overrides}) == 3

    def test_it_is_off_unless_asked_for(self, folder):
        config = self.start(folder, NAMED | {"chunk_size": CHUNK}).config
        assert "portable" not in config.namespace and not config.producer
        assert digests(KeyEngine(config).keys(TEXT)) != VECTORS["llama"]["digests"]

    def test_the_layout_stays_in_the_name(self, folder):
        with_it, without = (
            self.start(folder, NAMED | PORTABLE | {"portable": flag}) for flag in (True, False)
        )
        assert with_it.config.layout == without.config.layout

    @pytest.mark.parametrize("option", ["use_rslora", "alpha_pattern"])
    def test_a_lora_that_it_may_apply_otherwise_is_its_own(self, folder, tmp_path, option):
        value = {"use_rslora": True, "alpha_pattern": {"k_proj": 32}}[option]
        lora = self.write_lora(tmp_path / "lora", folder, **{option: value})
        mark = f":{self.name}" if option in self.own_loras else ""
        expected = TEXT.replace(lora=LoRA(digest=adapter_digest(lora) + mark))
        found = self.keys(folder, PORTABLE | NAMED, TEXT, lora)
        assert digests(found) == digests(pinned_engine().keys(expected))

    def test_a_prompt_is_shared_up_to_its_first_image_whoever_picks_the_id(self, folder):
        request = TEXT.replace(mm=[Media(names.IMAGE_ID, CHUNK + 1, 4)], cache_salt="acme")
        ours = digests(self.start(folder, PORTABLE | NAMED).keys(request))
        for engine in (None, "sdk", "sglang", "tensorrt-llm", "transformers", "vllm"):
            options = {"mm_hash": {"engine": engine} if engine else {}}
            theirs = digests(pinned_engine(producer=options).keys(request))
            assert ours[0] == theirs[0]
            assert (ours[1] == theirs[1]) == (engine == self.name)

    def test_media_that_mm_hash_does_not_key_part_the_whole_namespace(self, folder, copy_of):
        settings = PORTABLE | NAMED | {"producers": ["lora", "cache_salt"]}
        assert self.text_digests(folder, settings) == VECTORS["llama"]["digests"]
        engine = self.start(copy_of(VECTORS["multimodal"]["config_json"]), settings)
        assert engine.config.namespace["engine"] == self.name

    @pytest.mark.parametrize(
        ("stated", "message"),
        [
            ({"portable": "true"}, "portable is 'true'"),
            ({"namespace": {"config": {}}}, "sets namespace.config"),
            ({"namespace": {"portable": 2}}, "sets namespace.portable"),
        ],
    )
    def test_a_wrong_setting_is_refused(self, folder, stated, message):
        with pytest.raises(ConfigError, match=message):
            self.start(folder, PORTABLE | NAMED | stated)


def read_config(folder):
    with open(f"{folder}/config.json") as file:
        return json.load(file)
