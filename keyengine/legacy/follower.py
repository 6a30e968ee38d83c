"""A tracker's legacy side: whether its request may use legacy keys as it stands, and those keys."""

from itertools import takewhile

from keyengine.config import Config
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.losses import first_lost, lost_besides_media
from keyengine.legacy.schema import LegacySchema, LegacyState
from keyengine.producers.placeholder_substitution import substitute
from keyengine.request.draft import Draft
from keyengine.request.limits import MAX_POSITION
from keyengine.request.tokens import TOKEN_BYTES


class LegacyFollower:
    def __init__(self, config: Config, schema: LegacySchema, draft: Draft) -> None:
        self._config = config
        self._schema = schema
        self._draft = draft
        self._state: LegacyState | None = None
        self._verdicts: dict[tuple[bool, bool], str | None] = {}
        self._sound_until = 0  # substitution carries the media that start before this

    def rewind(self, position: int) -> None:
        """Forget what depends on the tokens, or the media, from `position` on."""
        self._sound_until = min(self._sound_until, position)
        if self._state is not None:
            self._state.rewind(position)

    def lost(self, has_plugin_keys: bool) -> str | None:
        """What `lost_by_legacy_key` would say."""
        draft = self._draft
        case = draft.has_embeds, has_plugin_keys
        if case not in self._verdicts:
            self._verdicts[case] = lost_besides_media(self._config, draft.origin, *case)
        if self._verdicts[case] or not draft.media:
            return self._verdicts[case]
        media = first_lost(draft.media.from_around(self._sound_until), self._config.legacy.schema)
        self._sound_until = MAX_POSITION + 1 if media is None else media.position
        return None if media is None else media.reason

    def keys(self) -> LegacyKeys:
        """Only if nothing is `lost`, so no two media overlap."""
        draft = self._draft
        number = self._config.legacy.schema
        if self._state is None:
            self._state = LegacyState(self._schema, number, self._schema.scope(draft.origin))
        since = self._state.token_count
        count = len(draft.packed) // TOKEN_BYTES
        if since < count:
            media = takewhile(lambda item: item.offset < count, draft.media.from_around(since))
            added = bytes(draft.packed[since * TOKEN_BYTES :])
            self._state.append(substitute(added, list(media), number, since))
        return self._state.keys()
