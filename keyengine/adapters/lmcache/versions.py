"""LMCache's releases, and where they differ.

It moves its modules and changes its wire between patch releases. So the release picks each path
and form, and a newer one is taken for the last that was tested.
"""

import re
from importlib import metadata
from typing import NamedTuple, Self

from keyengine.errors import ConfigError, quote

SUPPORTED = "0.5.7"  # the one to install
_NUMBERS = re.compile(r"([0-9]+)\.([0-9]+)(?:\.([0-9]+))?")
_BUILD = re.compile(r"(\.post[0-9]+)?(\+.+)?\Z")
_FIRST_RELEASE = dict.fromkeys(
    (
        "lmcache.mp.autostart",
        "lmcache.mp.lazy_offload_horizon_steps",
        "lmcache.mp.lazy_offload_max_deferral_seconds",
        "lmcache.mp.lazy_offload_max_drain_per_step",
    ),
    (0, 5, 6),
)


class LMCacheRelease(NamedTuple):
    numbers: tuple[int, ...]
    name: str  # the version, less what tells builds of one release apart

    @classmethod
    def of(cls, version: str) -> Self:
        name = _BUILD.sub("", version)
        found = _NUMBERS.match(name)
        return cls(tuple(map(int, found.groups("0"))) if found else (), name)

    @classmethod
    def installed(cls) -> Self:
        """Raises if there is none, or it is too old to try."""
        try:
            version = metadata.version("lmcache")
        except metadata.PackageNotFoundError:
            raise _refusal("LMCache is not installed") from None
        release = cls.of(version)
        if not release.is_tested and release.numbers <= TESTED[-1].numbers:
            raise _refusal(f"LMCache {version} is not supported")
        return release

    @property
    def is_tested(self) -> bool:
        return self in TESTED

    def module(self, newest_name: str) -> str:
        """Before 0.5.7, the in-process modules lie among the others."""
        if self.numbers >= (0, 5, 7):
            return newest_name
        return newest_name.replace("lmcache.inprocess.", "lmcache.", 1)

    @property
    def packs_tokens(self) -> bool:
        """Earlier MP clients take a list of tokens, and their servers read no other."""
        return self.numbers >= (0, 5, 7)

    @property
    def negotiates_chunk_size(self) -> bool:
        """Earlier MP servers keep their --chunk-size, whatever a model needs."""
        return self.numbers >= (0, 5, 7)

    @property
    def drives_groups_from_the_engine(self) -> bool:
        """Earlier, the transfer mode `engine_driven` moves one KV group, and in its own blocks."""
        return self.numbers >= (0, 5, 7)

    @property
    def asks_device_for_transfer_mode(self) -> bool:
        """Earlier releases take `lmcache_driven` on CUDA, and `engine_driven` elsewhere."""
        return self.numbers >= (0, 5, 6)

    @property
    def streams_kv_events(self) -> bool:
        """Earlier MP servers do not tell what enters and leaves their memory."""
        return self.numbers >= (0, 5, 6)

    @property
    def has_eviction_aware_offload(self) -> bool:
        """Earlier releases have the policy FIFO alone, with another interface."""
        return self.numbers >= (0, 5, 6)

    @property
    def lookup_client_sends_heartbeats(self) -> bool:
        """In 0.5.5 it means to, and never starts them."""
        return self.numbers >= (0, 5, 6)

    @property
    def load_unpins(self) -> bool:
        """In-process, a load gives up a lookup's pins, and so does the unpinning after it."""
        return self.numbers < (0, 5, 6)

    def has_option(self, name: str) -> bool:
        """False for one that a later release brought, and this one would ignore."""
        return self.numbers >= _FIRST_RELEASE.get(name, ())

    def stores_like_newest(self, *, device_type: str, is_recurrent: bool, is_sparse: bool) -> bool:
        """Whether its entries are known to hold the bytes of 0.5.7's.

        Each release has another way to cut a recurrent model's pages for some kernels, to copy or
        order the layers of a sparse attention's indexer, and to read other devices' caches.
        """
        is_common = device_type in ("cpu", "cuda") and not (is_recurrent or is_sparse)
        return self.is_tested and (is_common or self.name == SUPPORTED)

    def lacks(self, feature: str, instead: str) -> ConfigError:
        return ConfigError(
            f"LMCache {self.name} lacks {feature}; {instead}, or install LMCache {SUPPORTED}",
            reason="lmcache_version",
        )

    def check_is_named(self, tried: str | None, option: str) -> None:
        """An untested release runs only if `tried`, the value of `option`, names that very one."""
        if self.is_tested or (tried is not None and LMCacheRelease.of(tried) == self):
            return
        other = "" if tried is None else f", and {option} names {quote(tried)}"
        raise _refusal(
            f"LMCache {self.name} is not supported{other}",
            f'set {option} to "{self.name}" to try it',
        )


TESTED = tuple(map(LMCacheRelease.of, ("0.5.5", "0.5.6", SUPPORTED)))


def _refusal(state: str, *other_ways: str) -> ConfigError:
    ways = [f"install it with pip install 'lmcache=={SUPPORTED}.*'", *other_ways]
    tested = ", ".join(release.name for release in TESTED)
    return ConfigError(
        f"{state}; {', or '.join(ways)}. The tested releases are {tested}",
        reason="lmcache_version",
    )
