"""Binds the tenant's salt to the whole request."""

from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey, encoded_key


class CacheSaltProducer:
    name = "cache_salt"
    covers = ("cache_salt",)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        salt = request.cache_salt
        return [] if salt is None else [ExtraKey(salt)]

    def encoded_keys(self, request: Request) -> list[EncodedKey]:
        return [encoded_key(("cache_salt", values.encode(request.cache_salt), 0, None))]
