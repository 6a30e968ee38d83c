"""Copies one object on the server: only the version that was judged, and never over an entry."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from keyengine.stores import s3_conditions
from keyengine.stores.base import CopyOutcome
from keyengine.stores.s3_link import S3Link, S3Refusal
from keyengine.stores.s3_objects import SOURCE_ETAG, Found, head

_MOST_TRIES = 4


class Copier:
    def __init__(self, link: S3Link, check_lease: Callable[[], None]) -> None:
        s3_conditions.check_conditional_copies(link)
        self._link = link
        self._check_lease = check_lease
        self._has_checked_times = False

    def copy(self, old: str, new: str, version: str) -> CopyOutcome:
        tried: dict[str, Any] = {"CopySourceIfMatch": f'"{version}"', "IfNoneMatch": "*"}
        for _ in range(_MOST_TRIES):
            if self._copy_if(old, new, version, tried):
                return "copied"
            # S3 does not say which condition failed.
            target = head(self._link, new)
            if target is not None and target.size:
                return "exists"
            source = head(self._link, old)
            if source is None or source.version != version:
                return "gone"
            # An empty target is no entry, and a source that is a copy has an ETag of its own.
            over = {"IfNoneMatch": "*"} if target is None else {"IfMatch": f'"{target.etag}"'}
            by_etag = {"CopySourceIfMatch": f'"{source.etag}"', **over}
            if by_etag != tried:
                tried = by_etag
                continue
            # SeaweedFS 4.18 does not match its own ETag of an object that was uploaded in parts.
            if not self._is_settled(old, source):
                return "gone"
            written = datetime.fromtimestamp(source.modified, UTC)
            tried = {"CopySourceIfUnmodifiedSince": written, **over}
        raise S3Refusal("CopyObject", 412, "though its conditions hold")

    def _is_settled(self, key: str, source: Found) -> bool:
        """Whether `source` outlived the second of its writing, so any rewrite has a later time."""
        if not self._has_checked_times:
            s3_conditions.check_copies_by_time(self._link)
            self._has_checked_times = True
        if source.age > 0:
            return True
        time.sleep(1)
        found = head(self._link, key)
        return found is not None and found.etag == source.etag

    def _copy_if(self, old: str, new: str, version: str, conditions: dict[str, Any]) -> bool:
        self._check_lease()
        try:
            self._link.call(
                "copy_object",
                Key=new,
                CopySource={"Bucket": self._link.bucket, "Key": old},
                MetadataDirective="REPLACE",
                Metadata={SOURCE_ETAG: version},
                **conditions,
            )
        except S3Refusal as refusal:
            if refusal.is_failed_condition or refusal.is_missing_object:
                return False
            if refusal.code == "InvalidArgument" and head(self._link, old) is None:
                return False  # how SeaweedFS says that the source is missing
            raise
        return True
