"""Writes, lists and migrates the entries of an S3 bucket."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from keyengine._util.batches import batched
from keyengine.stores import s3_conditions
from keyengine.stores.base import CopyOutcome, Room, Store, check_name
from keyengine.stores.reader import Entry
from keyengine.stores.s3_copy import Copier
from keyengine.stores.s3_lease import Lease
from keyengine.stores.s3_link import Backoff, S3Refusal
from keyengine.stores.s3_names import FLAT, OWN_PREFIX, form_of, object_key, recognise_object
from keyengine.stores.s3_objects import Found, may_go_on
from keyengine.stores.s3_reader import S3Reader
from keyengine.targets import StoredName

_RECORD = ".record"
_MOST_DELETED_AT_ONCE = 1000
_PASSING_CODES = ("SlowDown", "InternalError", "ServiceUnavailable")
_Listed = tuple[str, Found]


class S3Store(S3Reader, Store):
    def __init__(self, url: str, *, timeout: float = 30.0) -> None:
        super().__init__(url, timeout=timeout)
        self._reopen = partial(S3Store, url, timeout=timeout)
        self._lease: Lease | None = None
        self._copier: Copier | None = None

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        with self._failing("write to"):
            self._link.call("put_object", Key=object_key(name, form_of(name)), Body=payload)

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        return chain.from_iterable(map(self.describe, self.listing()))

    def listing(self) -> Iterator[list[_Listed]]:
        for page in self._pages(""):
            yield [
                (item["Key"], Found.of_listed(item))
                for item in page
                if not item["Key"].startswith(OWN_PREFIX)
            ]

    def _pages(self, prefix: str) -> Iterator[list[dict[str, Any]]]:
        position: dict[str, str] = {}
        with self._failing("list"):
            while True:
                page = self._link.call("list_objects_v2", Prefix=prefix, **position)
                yield page.get("Contents", [])
                if page["IsTruncated"]:
                    position = {"ContinuationToken": page["NextContinuationToken"]}
                elif may_go_on(page) and not self._is_directory_bucket:
                    position = {"StartAfter": page["Contents"][-1]["Key"]}
                else:
                    return

    def describe(self, batch: list[_Listed]) -> list[tuple[Entry, StoredName | None]]:
        described = []
        for key, found in batch:
            form, known = recognise_object(key)
            described.append((found.entry(key, form), known if found.size else None))
        return described

    def reopener(self) -> Callable[[], Store] | None:
        return self._reopen if type(self) is S3Store else None

    def flatten(self, text: str) -> dict[str, str]:
        return {FLAT: object_key(text, FLAT)}

    def room(self) -> Room:
        return Room()

    def delete(self, entries: Iterable[Entry]) -> None:
        self._delete({"Key": object_key(entry.name, entry.form)} for entry in entries)

    def delete_history(self, is_doomed: Callable[[str], bool]) -> None:
        """A bucket with versioning keeps what is deleted. This removes it for good."""
        with self._failing("delete old versions from"):
            if self._is_directory_bucket or "Status" not in self._link.call(
                "get_bucket_versioning"
            ):
                return
            self._delete([each for each in self._versions() if is_doomed(each["Key"])])

    def _versions(self) -> Iterator[dict[str, str]]:
        position: dict[str, str] = {}
        while True:
            page = self._link.call("list_object_versions", **position)
            for item in chain(page.get("Versions", ()), page.get("DeleteMarkers", ())):
                yield {"Key": item["Key"], "VersionId": item["VersionId"]}
            if not page["IsTruncated"]:
                return
            markers = {name: page.get(f"Next{name}") for name in ("KeyMarker", "VersionIdMarker")}
            position = {name: marker for name, marker in markers.items() if marker}

    def _delete(self, objects: Iterable[dict[str, str]]) -> None:
        with self._failing("delete from"):
            for batch in batched(objects, _MOST_DELETED_AT_ONCE):
                self._check_lease()
                # A batch is sent as XML, which cannot carry control characters.
                odd = [each for each in batch if not each["Key"].isprintable()]
                self._link.each(lambda each: self._link.call("delete_object", **each), odd)
                self._delete_batch([each for each in batch if each["Key"].isprintable()])

    def _delete_batch(self, objects: list[dict[str, str]]) -> None:
        """The reply is 200 even if some objects stay, and lists those."""
        backoff = Backoff(self._link.timeout)
        while objects:
            reply = self._link.call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            failures = {each["Key"]: each["Code"] for each in reply.get("Errors", ())}
            objects = [each for each in objects if each["Key"] in failures]
            if failures:
                lasting = [code for code in failures.values() if code not in _PASSING_CODES]
                pause = backoff.next_pause()
                if lasting or pause is None:
                    raise S3Refusal("DeleteObjects", 200, min(lasting or failures.values()))
                time.sleep(pause)

    def copy_form(self, source: Entry, name: str) -> str:
        return form_of(name)

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        if not moves:
            return []
        with self._failing("write to"):
            copier = self._copier = self._copier or Copier(self._link, self._check_lease)

            def copy_one(move: tuple[Entry, str]) -> CopyOutcome:
                source, name = move
                if source.version is None or not source.size:
                    return "gone"
                old = object_key(source.name, source.form)
                return copier.copy(old, object_key(name, form_of(name)), source.version)

            return self._link.each(copy_one, moves)

    def record_names(self) -> list[str]:
        keys = [item["Key"] for item in chain.from_iterable(self._pages(OWN_PREFIX))]
        return sorted(key[len(OWN_PREFIX) : -len(_RECORD)] for key in keys if key.endswith(_RECORD))

    def read_record(self, name: str) -> bytes | None:
        with self._failing("read"):
            return self._read_object(OWN_PREFIX + name + _RECORD)

    def write_record(self, name: str, content: bytes | None) -> None:
        key = OWN_PREFIX + name + _RECORD
        self._check_lease()
        with self._failing("write to"):
            if content is None:
                self._link.call("delete_object", Key=key)
            else:
                self._link.call("put_object", Key=key, Body=content)

    @contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        with self._failing("lock"):
            s3_conditions.check_conditional_puts(self._link)
        lease = Lease(self._link, self._address.lease_seconds)
        with lease.held(self._locked_error()) as check:
            self._lease = lease
            try:
                yield check
            finally:
                self._lease = None

    def _check_lease(self) -> None:
        if self._lease is not None:
            self._lease.check()
