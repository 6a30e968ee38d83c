import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyengine import Config, ConfigError, KeyEngine
from support import BASE, make_engine

TEXT = '# é\nmodel = "org/vlm"\nkv_dtype = "bf16"\n\n[namespace]\nnote = """a\nb"""\n'


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_dtype": "auto"}, "resolved dtype"),
        ({"kv_dtype": "bflaot16"}, "did you mean 'bfloat16'"),
        ({"model": ""}, "model is empty"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"chunk_size": True}, "chunk_size is True"),
        ({"chunk_size": "256"}, "chunk_size is '256'"),
        ({"lookahead": -1}, "lookahead is -1"),
        ({"separator": []}, "separator"),
        ({"placeholder_token_ids": [-1]}, "placeholder_token_ids"),
        ({"hash": "md5"}, "hash is 'md5'.*'sha256'"),
        ({"hash": "xxh3_128"}, "trusted_clients"),
        ({"phase": "both"}, "phase is 'both'.*'dual'"),
        ({"worker_id": 1}, "below world_size"),
        ({"phase": "dual", "kv_groups": 2}, "name no group"),
        ({"phase": "dual", "layers": 2, "legacy": {"path": "mp"}}, "name no layer"),
        ({"write_legacy": True}, "write_legacy"),
        ({"target": "lmcache-mp", "chunk_size": 4}, "8 tokens or more"),
        ({"target": "lmcache-mp", "partial_chunks": True}, "only full chunks"),
        ({"namespace": {"a": object()}}, r"\[namespace\] holds a value of type object"),
        ({"layout": {"a": 2**70}}, r"\[layout\]"),
        ({"legacy": {"algoritm": "x"}}, "did you mean 'algorithm'"),
        ({"legacy": {"algorithm": "blake3"}}, "legacy.path = 'inprocess'"),
        ({"legacy": {"schema": 2}}, "legacy.schema is 2"),
        ({"legacy": {"pythonhashseed": "x"}}, "pythonhashseed is 'x'"),
        ({"producers": ["mmhash"]}, "did you mean 'mm_hash'"),
        ({"producers": ["lora", "lora"]}, "two producers are named 'lora'"),
        ({"producers": "lora"}, "producers is 'lora'"),
        ({"producers": ["no.such:Thing"]}, "cannot be loaded: ModuleNotFoundError"),
        ({"producer": {"lorra": {}}}, "did you mean 'lora'"),
        ({"producer": {"lora": {"require_digests": True}}}, "did you mean 'require_digest'"),
        ({"producer": {"mm_hash": {"trust_uuids": "false"}}}, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(**settings)


def test_a_missing_setting_or_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match="'kv_dtype' is required"):
        Config.load({"model": "m"})
    with pytest.raises(ConfigError, match="nowhere.toml.*No such file"):
        Config.load(tmp_path / "nowhere.toml")


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.rstrip().encode(),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=lambda content: content[:4].hex(),
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "config").write_bytes(content)
    assert Config.load(tmp_path / "config") == Config.load(BASE | {"namespace": {"note": "a\nb"}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("latin-1"), "save it as UTF-8"),
        (b"model = ", "not valid TOML"),
        (b"a = " + b"[" * 100_000, "nested too deeply"),
        (b"#" * 2_000_000, "limit of 1 MiB"),
        (gzip.compress(TEXT.encode())[:-9], "cannot read"),
        (TEXT.encode() + b"when = 2026-01-01", "value of type date"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(content, message, tmp_path):
    (tmp_path / "config").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        Config.load(tmp_path / "config")


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(["mp", "dual", "legacy", "lmcache-mp", "lora", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["path", "schema", "dtype", "lora", "", 1]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(Config.__struct_fields__), anything, max_size=2))
def test_fuzzed_settings_give_an_engine_or_a_config_error(settings):
    try:
        engine = KeyEngine(BASE | settings)
    except ConfigError as error:
        assert len(str(error)) < 1000
    else:
        assert KeyEngine(engine.config).namespace_id == engine.namespace_id


@given(st.integers(0, len(TEXT)), st.integers(0, 9), st.binary(max_size=6))
def test_a_fuzzed_file_gives_a_config_or_a_config_error(tmp_path_factory, at, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_bytes(TEXT.encode()[:at] + inserted + TEXT.encode()[at + removed :])
    try:
        assert Config.load(path).kv_dtype in ("bfloat16", "float16")
    except ConfigError as error:
        assert len(str(error)) < 1000
