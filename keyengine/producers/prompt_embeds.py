"""Binds each embedding row to its position."""

from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey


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
