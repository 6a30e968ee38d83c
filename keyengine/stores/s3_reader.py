"""Finds and reads the entries of an S3 bucket."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

from keyengine.key import SCHEMA
from keyengine.stores.reader import Entry, StoreReader
from keyengine.stores.s3_link import S3Link
from keyengine.stores.s3_names import can_be_a_key, form_of, has_a_lookalike, object_key
from keyengine.stores.s3_objects import Found, head, may_go_on
from keyengine.stores.s3_url import parse_s3_url

_HEADS_FOR_A_PAGE = 32  # about what a full page of a listing costs us


class S3Reader(StoreReader):
    first_batch = 4  # each name is a request of its own

    def __init__(self, url: str, *, timeout: float = 30.0) -> None:
        self._address = parse_s3_url(url)
        self._link = S3Link(self._address.bucket, timeout)
        self._failing = self._link.failing
        self.url = self._link.url
        # Such a bucket (S3 Express) lists in no order, and keeps no versions.
        self._is_directory_bucket = self._address.bucket.endswith(("--x-s3", "--xa-s3"))

    def contains(self, names: Sequence[str]) -> list[bool]:
        keys = list(map(_sure_key, names))
        with self._failing("read"):
            found = self._look_for(keys, with_versions=False)
        return [key in found for key in keys]

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        keys = list(map(_sure_key, names) if forms is None else map(object_key, names, forms))
        forms = list(map(form_of, names)) if forms is None else forms
        with self._failing("read"):
            found = self._look_for(keys, with_versions=True)
        return [
            found[key].entry(name, form) if key in found else None
            for name, form, key in zip(names, forms, keys, strict=True)
        ]

    def _look_for(self, keys: Iterable[str], *, with_versions: bool) -> dict[str, Found]:
        """Those of the objects that are there and not empty."""
        wanted = sorted(filter(can_be_a_key, set(keys)))
        found: dict[str, Found | None] = {}
        for _, of_one_owner in groupby(wanted, _owner_of):
            found.update(self._by_listing(list(of_one_owner)))
        was_listed = bool(found)
        unsure = [
            key
            for key in wanted
            if key not in found or (with_versions and found[key] and _may_be_a_copy(key))
        ]
        found.update(zip(unsure, self._link.each(partial(head, self._link), unsure), strict=True))
        if wanted and not was_listed and not any(found.values()):
            self._link.call("head_bucket")  # a bucket that is gone is an outage, not a miss
        return {key: each for key, each in found.items() if each and each.size}

    def _by_listing(self, keys: list[str]) -> Iterator[tuple[str, Found | None]]:
        """Answers for the first of the sorted `keys`, for as long as a page answers enough."""
        prefix = os.path.commonprefix(keys)  # noqa: RUF071 (these are no paths)
        # Servers that keep objects as files list a name with "/" out of order, or changed.
        if self._is_directory_bucket or any("/" in key for key in keys):
            return
        done = 0
        while len(keys) - done >= _HEADS_FOR_A_PAGE:
            page = self._link.call("list_objects_v2", Prefix=prefix, StartAfter=keys[done][:-1])
            listed = {item["Key"]: item for item in page.get("Contents", ())}
            end = bisect_right(keys, max(listed, default="")) if may_go_on(page) else len(keys)
            for key in keys[done:end]:
                yield key, Found.of_listed(listed[key]) if key in listed else None
            if end - done < _HEADS_FOR_A_PAGE:
                return
            done = end

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"):
            return self._read_object(object_key(entry.name, entry.form))

    def _read_object(self, key: str) -> bytes | None:
        reply = self._link.call_if_there("get_object", key)
        return None if reply is None else bytes(reply["Body"])

    def close(self) -> None:
        self._link.close()


def _sure_key(name: str) -> str:
    """Empty, which no object's key is, if the object could hold another name's KV."""
    return "" if has_a_lookalike(name) else object_key(name, form_of(name))


def _owner_of(key: str) -> str:
    """The model of an LMCache name, or all of a native key but its digest."""
    return key.partition("@")[0] if "@" in key else key.rpartition(".")[0]


def _may_be_a_copy(key: str) -> bool:
    return key.startswith(f"ke{SCHEMA}.")
