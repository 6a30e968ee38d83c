"""Binds the request's tags, LMCache's `lmcache.tag.*` settings among them."""

from keyengine.extra_key import ExtraKey
from keyengine.request import Request


class TagsProducer:
    name = "tags"
    covers = ("tags",)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        tags = request.tags
        return [ExtraKey(tags)] if tags else []
