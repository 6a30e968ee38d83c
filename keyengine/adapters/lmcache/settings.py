"""LMCache's own settings and request options, held against the census."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from keyengine.adapters.common import departures
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.lmcache.versions import LMCacheRelease
from keyengine.errors import ConfigError, IdentityError
from keyengine.request import TAG_PREFIX

PREFIX = "lmcache."
MP_PREFIX = "lmcache.mp."
EXTRA_PREFIX = "lmcache.extra_config."

# Families of names with a part that the operator chooses. The census spells that part NAME.
_FAMILIES = (
    (re.compile(r"((?:remote_)?storage_plugin\.).+(\.[^.]+)"), r"\1NAME\2"),
    (re.compile(r"(histogram_bucket_|mooncake_).+"), r"\1NAME"),
)
# The other back ends always write a header, or never.
_OPTIONAL_HEADER = {"fs", "hf3fs", "mooncakestore", "external"}
_SAME_AS_NAIVE = ("naive", "kivi", None)  # LMCache's KIVI serializer returns what it is given


def unsupported(setting: str, why: str) -> ConfigError:
    return ConfigError(
        f"LMCache's {setting} is not supported: {why}; turn it off", reason="lmcache_mode"
    )


def check_request_options(options: Mapping[str, Any], waived: Collection[str]) -> None:
    """Raises `IdentityError` if the `lmcache.*` options of a request may change its KV."""
    present = [
        name
        for name, value in options.items()
        if value is not None and not name.startswith(TAG_PREFIX)
    ]
    Census.of("lmcache").check_request(Kind.TRANSFER, present, waived)


def respells_slashes(config: Any) -> bool:
    """S3 spells "/" as "_", and the local disk as "-"."""
    return bool(config.local_disk) or "s3" in _remote_kinds(config)


def check_flattened_tags(options: Mapping[str, Any]) -> None:
    """Raises `IdentityError` if a tag would share its legacy entries with another."""
    if any("/" in f"{name}{tag}" for name, tag in options.items() if name.startswith(TAG_PREFIX)):
        raise IdentityError(
            "on S3 and on LMCache's local disk, a tag with '/' has the legacy entries of one with "
            "'_' or '-'; phase 'native' caches it. If stock nodes served both, legacy.clean_for "
            "is untrue",
            reason="legacy_tags",
        )


def review_mp(options: Mapping[str, Any], waived: Collection[str]) -> departures.Entries:
    """`options` is `kv_connector_extra_config`, of which the MP path reads only its own."""
    stated = {
        name: value for name, value in options.items() if name.startswith(MP_PREFIX) and value
    }
    release = LMCacheRelease.installed()
    for name in stated:
        if not release.has_option(name):
            raise release.lacks(f"the option {name}", "remove it")
    return _review(stated, waived)


def review_in_process(config: Any, waived: Collection[str]) -> departures.Entries:
    """`config` is an `LMCacheEngineConfig`, with the file, variables and options applied."""
    _refuse_unsound_stores(config)
    return _review(dict(_departing(config)), waived)


def keyed_settings(config: Any) -> list[str]:
    """Those of the config's settings that a connector would put into the stored names."""
    census = Census.of("lmcache")
    groups = {name: census.group(Kind.SETTING, name) for name, _ in _departing(config)}
    return [
        name
        for name, group in groups.items()
        if group and group.role in (Role.NAMESPACE, Role.LAYOUT) and not group.is_left_to_adapter
    ]


def _departing(config: Any) -> Iterator[tuple[str, object]]:
    """The settings that are not at LMCache's defaults, less those that have no effect."""
    remotes = _remote_kinds(config)
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name == "remote_serde" and (value in _SAME_AS_NAIVE or not remotes):
            continue
        if field.name == "use_gpu_connector_v3" and config.use_layerwise:
            continue
        if value != field.default:
            yield PREFIX + field.name, value
    drops_header = not (config.use_layerwise or remotes.isdisjoint(_OPTIONAL_HEADER))
    for key, value in (config.extra_config or {}).items():
        if key != "save_chunk_meta":
            yield extra_name(str(key)), value
        elif drops_header and not value:
            yield extra_name(key), False


def extra_name(key: str) -> str:
    """The census's name for a key of LMCache's `extra_config`."""
    for pattern, spelling in _FAMILIES:
        if match := pattern.fullmatch(key):
            family = EXTRA_PREFIX + match.expand(spelling)
            if Census.of("lmcache").group(Kind.SETTING, family):
                return family
    return EXTRA_PREFIX + key


def refuse_shared_stages(config: Any, metadata: Any, pipeline_size: int) -> None:
    """Under MLA a remote store gives every rank the entries of rank 0, whatever its layers."""
    option = config.get_extra_config_value
    reads_rank_0 = option("remote_enable_mla_worker_id_as0", True)
    each_rank_loads = not option("save_only_first_rank", True)
    has_stages = metadata.use_mla and pipeline_size > 1
    if has_stages and reads_rank_0 and each_rank_loads and _remote_kinds(config):
        raise unsupported(
            "extra_config.remote_enable_mla_worker_id_as0",
            "with pipeline parallelism it gives every stage the first stage's KV",
        )


def _review(departing: Mapping[str, object], waived: Collection[str]) -> departures.Entries:
    census = Census.of("lmcache")
    for name, value in departing.items():
        group = census.group(Kind.SETTING, name)
        if value and group and group.role is Role.REFUSED and not group.checked:
            raise unsupported(name, group.why)
    return departures.review(census, Kind.SETTING, departing, waived)


def _remote_kinds(config: Any) -> set[str]:
    kinds = {plugin.partition(".")[0] for plugin in config.remote_storage_plugins or ()}
    if config.remote_url:
        kinds.add(config.remote_url.partition("://")[0])
    return kinds


def _refuse_unsound_stores(config: Any) -> None:
    if "mock" in _remote_kinds(config):
        raise unsupported("remote_url mock://", "it answers with memory that holds no KV")
    for key, template in (config.extra_config or {}).items():
        is_template = str(key).endswith("row_key_template")
        if is_template and not ("hash" in str(template) and "model" in str(template)):
            raise unsupported(f"extra_config.{key}", "a name needs both {hash} and {model}")
