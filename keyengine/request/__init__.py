"""A request, its parts, and the checks and encodings that they go through."""

# Released pickles of a request name `_restore` here.
from keyengine.request.request import IDENTITY_FIELDS, TAG_PREFIX, Request, TagValue, _restore

__all__ = ["IDENTITY_FIELDS", "TAG_PREFIX", "Request", "TagValue", "_restore"]
