"""Binds the request's tags, LMCache's `lmcache.tag.*` settings among them."""

from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey


class TagsProducer:
    name = "tags"
    covers = ("tags",)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        tags = request.tags
        return [ExtraKey(tags)] if tags else []
