"""Checks an S3 URL. No message quotes it, since someone may have put a secret key there."""

import re
from typing import NamedTuple

from keyengine.errors import StoreError

_DEFAULT_LEASE_SECONDS = 30
_URL = re.compile(r"s3://([A-Za-z0-9._-]{1,255})/?(?:\?lease=([1-9][0-9]{0,4}))?")


class S3Address(NamedTuple):
    bucket: str
    lease_seconds: int


def parse_s3_url(url: str) -> S3Address:
    match = _URL.fullmatch(url)
    if match is not None and not match[1].endswith((".amazonaws.com", ".amazonaws.com.cn")):
        return S3Address(match[1], int(match[2] or _DEFAULT_LEASE_SECONDS))
    rest = url.removeprefix("s3://")
    if "@" in rest:
        problem = "it takes no credentials; they come from the usual AWS settings"
    elif match is not None or ":" in rest:
        problem = "it names a host, as LMCache's URL does; set the endpoint in AWS_ENDPOINT_URL"
    elif "/" in rest.partition("?")[0].rstrip("/"):
        problem = "it has a path, but LMCache keeps its objects at the top of a bucket"
    else:
        problem = "its bucket or its option is not valid"
    raise StoreError(
        f"cannot read the store's URL: {problem}. Give s3://BUCKET[?lease=SECONDS]",
        reason="store_url",
    )
