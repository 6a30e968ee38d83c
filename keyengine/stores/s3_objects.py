"""What S3 says of its objects."""

from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from keyengine.stores.reader import Entry
from keyengine.stores.s3_link import S3Link, S3Refusal

# A copy's ETag differs from its source's after a multipart upload, or under KMS. So a copy carries
# its source's in this field of its metadata.
SOURCE_ETAG = "keyengine-source-etag"
_LONGEST_FILE_NAME = 255
_HALF_A_PAGE = 500


class Found(NamedTuple):
    size: int
    modified: float
    etag: str
    # A listing gives neither of these.
    source_etag: str | None = None
    age: float = 0

    @classmethod
    def of_listed(cls, item: dict[str, Any]) -> "Found":
        return cls(item["Size"], item["LastModified"].timestamp(), item["ETag"].strip('"'))

    @property
    def version(self) -> str:
        return self.source_etag or self.etag

    def entry(self, name: str, form: str) -> Entry:
        return Entry(name, form, self.size, self.modified, self.version)


def head(link: S3Link, key: str) -> Found | None:
    try:
        reply = link.call_if_there("head_object", key)
    except S3Refusal as refusal:
        if refusal.status in (400, 414) and len(key.encode()) > _LONGEST_FILE_NAME:
            return None  # too long for this server, so nobody has written it
        raise
    if reply is None:
        return None
    metadata = {name.lower(): value for name, value in reply["Metadata"].items()}
    return Found(
        size=reply["ContentLength"],
        modified=reply["LastModified"].timestamp(),
        etag=reply["ETag"].strip('"'),
        source_etag=metadata.get(SOURCE_ETAG),
        age=age_of(reply),
    )


def age_of(reply: dict[str, Any]) -> float:
    """The seconds since the object was written, at least, by the server's own clock."""
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    if date is None:
        return 0
    age: float = parsedate_to_datetime(date).timestamp() - reply["LastModified"].timestamp()
    return max(age - 1, 0)  # both times are cut to a second


def may_go_on(page: dict[str, Any]) -> bool:
    """SeaweedFS counts emptied folders towards a page, and then calls a long one the last."""
    return bool(page["IsTruncated"]) or len(page.get("Contents", ())) >= _HALF_A_PAGE
