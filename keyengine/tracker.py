"""The keys of a request that grows, gains media or is cut back.

A change is checked in full before it is taken, and hashes nothing: it marks the position from which
the hashing is void, and the next reader of the keys goes on from there.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keyengine.errors import RequestError
from keyengine.key import Keys
from keyengine.keyer import Keyer
from keyengine.legacy.follower import LegacyFollower
from keyengine.legacy.plan import Plan
from keyengine.producers.runner import Step
from keyengine.request import Request
from keyengine.request.arguments import check_media
from keyengine.request.draft import EMBEDS, MEDIA, NO_CUT, TOKENS, Draft, Preview
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import Media
from keyengine.request.limits import check_media_count, check_position, check_token_count
from keyengine.request.tokens import TOKEN_BYTES, pack
from keyengine.schema.timeline import Timeline

# Their built-in producers give one extra key for each item or row, which starts where that does.
_POSITIONAL_FIELDS = ("mm", "prompt_embeds")


class _Answer(NamedTuple):
    """What a plugin said, and what it read to say so."""

    plugin: Step
    extras: list[EncodedKey]
    read: set[str]


class Tracker:
    """Always holds what a fresh computation would give, and hashes only what is new.

    Made by `KeyEngine.track`. A refused change leaves it as it was. It is for one thread at a time.
    """

    def __init__(self, keyer: Keyer, request: Request) -> None:
        self._keyer = keyer
        self._scope = keyer.scope_for(request)
        self._draft = Draft(request)
        self._guard = keyer.new_guard()
        self._legacy: LegacyFollower | None = None
        self._answers: dict[str, _Answer] = {}
        fields = request.identity_fields()
        keyer.producers.check_covered(fields, not keyer.phase.uses_schema_2)
        if self._guard is not None:
            self._guard.check(self._draft.packed, request.mm)
            self._guard.add(request.mm)
        extras = []
        for step in keyer.producers.steps if fields else keyer.producers.plugins:
            if step.field is None:
                answer = self._answers[step.name] = self._ask(step)
                extras += answer.extras
            elif step.field in fields:
                extras += step.run(request)
        self._timeline = Timeline(extras)
        self._state = keyer.schema.start(self._timeline)
        if keyer.phase.uses_schema_2:
            self._state.advance(self._draft.packed)

    @property
    def token_count(self) -> int:
        return len(self._draft.packed) // TOKEN_BYTES

    @property
    def request(self) -> Request:
        """The request as it stands now."""
        return Preview(self._draft).replace()

    @property
    def keys(self) -> Keys:
        """The schema 2 keys as they stand now. Later changes do not alter what is returned."""
        if not self._keyer.phase.uses_schema_2 and self._draft.media:
            self._keyer.producers.check_covered(["mm"])
        return self._state.keys(self._scope, self._draft.packed)

    @property
    def plan(self) -> Plan:
        """The keys to read and to write in the engine's phase."""
        keyer = self._keyer
        keys = None
        if keyer.phase.uses_schema_2:
            keys = self._state.keys(self._scope, self._draft.packed)
        if not keyer.phase.reads_legacy:
            return keyer.plan(keys)
        if self._legacy is None:
            self._legacy = LegacyFollower(keyer.config, keyer.legacy, self._draft)
        if lost := self._legacy.lost(any(answer.extras for answer in self._answers.values())):
            return keyer.plan(keys, lost=lost)
        return keyer.plan(keys, self._legacy.keys())

    def extend(self, tokens: Any, mm: Iterable[Media] | None = ()) -> None:
        """Append tokens, and any media that came with them, at offsets from the prompt's start."""
        added = pack(tokens)
        media = () if mm is None else check_media(mm)
        draft = self._draft
        before = len(draft.packed) // TOKEN_BYTES
        check_token_count(before + len(added) // TOKEN_BYTES)
        if media:
            check_media_count(len(draft.media) + len(media))
            self._keyer.producers.check_covered(["mm"], not self._keyer.phase.uses_schema_2)
        draft.append(added)
        if not (media or self._guard or self._answers):
            return
        try:
            if self._guard is not None:
                self._guard.check(draft.packed, media, since=before)
            extras = self._extras_of(media) if media else []
            answers = self._ask_again({TOKENS, MEDIA} if media else {TOKENS}, media)
        except BaseException:
            draft.cut_tokens(before)
            raise
        if media:
            self._take_media(media, extras)
        self._take_answers(answers)

    def truncate(self, token_count: int) -> None:
        """Keep `token_count` tokens, and forget the media and embeddings that start after them."""
        cut = check_position("the token count to keep", token_count)
        if cut > self.token_count:
            raise RequestError(
                f"cannot truncate to {cut} tokens: the tracker holds {self.token_count}"
            )
        draft = self._draft
        changed = {TOKENS} if cut < self.token_count else set()
        if draft.media.reaches(cut):
            changed.add(MEDIA)
        if cut < draft.row_count:
            changed.add(EMBEDS)
        if not changed:
            return
        answers = self._ask_again(changed, cut=cut)
        forgotten = draft.cut(cut)
        if self._guard is not None:
            self._guard.cut(cut, forgotten)
        for step in self._keyer.producers.steps:
            if step.field in _POSITIONAL_FIELDS:
                self._timeline.cut(step.name, cut)
        self._rewind(cut)
        self._take_answers(answers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (self._keyer, self.request)

    def _extras_of(self, media: Sequence[Media]) -> list[EncodedKey]:
        alone = Request((), media, cache_salt=self._draft.origin.cache_salt)
        steps = self._keyer.producers.steps
        return next((step.run(alone) for step in steps if step.field == "mm"), [])

    def _ask(self, plugin: Step, added: Sequence[Media] = (), cut: int = NO_CUT) -> _Answer:
        preview = Preview(self._draft, added, cut)
        return _Answer(plugin, plugin.run(preview), preview.read)

    def _ask_again(
        self, changed: set[str], added: Sequence[Media] = (), cut: int = NO_CUT
    ) -> list[_Answer]:
        stale = [answer for answer in self._answers.values() if answer.read & changed]
        return [self._ask(answer.plugin, added, cut) for answer in stale]

    def _take_media(self, media: Sequence[Media], extras: Sequence[EncodedKey]) -> None:
        self._draft.media.add(media)
        if self._guard is not None:
            self._guard.add(media)
        self._timeline.add(extras)
        self._rewind(min(item.offset for item in media))

    def _take_answers(self, answers: Iterable[_Answer]) -> None:
        for answer in answers:
            name = answer.plugin.name
            self._answers[name] = answer
            position = self._timeline.replace(name, answer.extras)
            if position is not None:
                self._state.rewind(position)

    def _rewind(self, position: int) -> None:
        self._state.rewind(position)
        if self._legacy is not None:
            self._legacy.rewind(position)
