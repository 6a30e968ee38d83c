"""Binds the tenant's salt to the whole request."""

from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey


class CacheSaltProducer:
    name = "cache_salt"
    covers = ("cache_salt",)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        salt = request.cache_salt
        return [] if salt is None else [ExtraKey(salt)]
