"""A request, its parts, and the checks and encodings that they go through."""

from keyengine.request.arguments import TAG_PREFIX, TagValue

# Released pickles of a request name `_restore` here.
from keyengine.request.request import IDENTITY_FIELDS, Request, _restore

__all__ = ["IDENTITY_FIELDS", "TAG_PREFIX", "Request", "TagValue", "_restore"]
