"""Some servers that speak S3 ignore a condition that they do not know, and say nothing."""

from datetime import UTC, datetime
from typing import Any

from keyengine.errors import StoreError
from keyengine.stores.s3_link import S3Link, S3Refusal
from keyengine.stores.s3_names import OWN_PREFIX

_SOURCE = f"{OWN_PREFIX}probe-source"
_TARGET = f"{OWN_PREFIX}probe-target"
_OTHER_ETAG = f'"{"0" * 32}"'


def check_conditional_puts(link: S3Link) -> None:
    """Without these, two runners could both hold the lock."""
    link.call("put_object", Key=_TARGET, Body=b"probe")
    _expect_refusal(link, "If-None-Match", "put_object", Body=b"probe", IfNoneMatch="*")
    _expect_refusal(link, "If-Match", "put_object", Body=b"probe", IfMatch=_OTHER_ETAG)


def check_conditional_copies(link: S3Link) -> None:
    """Without these, a copy could take bytes that were never judged, or replace a node's."""
    for key in (_SOURCE, _TARGET):
        link.call("put_object", Key=key, Body=b"probe")
    source = {"Bucket": link.bucket, "Key": _SOURCE}
    _expect_refusal(link, "If-None-Match", "copy_object", CopySource=source, IfNoneMatch="*")
    _expect_refusal(
        link,
        "x-amz-copy-source-if-match",
        "copy_object",
        CopySource=source,
        CopySourceIfMatch=_OTHER_ETAG,
    )


def check_copies_by_time(link: S3Link) -> None:
    _expect_refusal(
        link,
        "x-amz-copy-source-if-unmodified-since",
        "copy_object",
        CopySource={"Bucket": link.bucket, "Key": _SOURCE},
        CopySourceIfUnmodifiedSince=datetime(2000, 1, 1, tzinfo=UTC),
    )


def _expect_refusal(link: S3Link, header: str, operation: str, **arguments: Any) -> None:
    try:
        link.call(operation, Key=_TARGET, **arguments)
    except S3Refusal as refusal:
        if not refusal.is_failed_condition:
            raise
        return
    raise StoreError(
        f"the server of the store {link.url} ignores {header} on {operation}, so it cannot be "
        "changed safely; lookups still work",
        reason="store_conditions",
    )
