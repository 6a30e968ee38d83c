"""Binds each embedding row to its position."""

from keyengine.kernel import PACKS_IN_C, native
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey


class PromptEmbedsProducer:
    name = "prompt_embeds"
    covers = ("prompt_embeds",)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        embeds = request.prompt_embeds
        if embeds is None:
            return []
        # A key for each row needs no knowledge of where chunks, segments or lookahead end.
        return [
            ExtraKey(row, position, position + 1)
            for position, row in enumerate(embeds.rows)
            if row is not None
        ]

    def encoded_keys(self, request: Request) -> list[EncodedKey]:
        """What `extra_keys` gives, ready to be hashed."""
        embeds = request.prompt_embeds
        if PACKS_IN_C and embeds is not None:
            return native.row_keys(EncodedKey, self.name, embeds.rows)
        return [
            EncodedKey(self.name, values.encode(key.value), key.start, key.end)
            for key in self.extra_keys(request)
        ]
