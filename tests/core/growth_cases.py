"""Work that must grow no faster than its input. The tests count it, and the benchmark times it.

Each case takes a size, and gives a call that can be repeated.
"""

from contextlib import suppress
from functools import partial

from keyengine import ExtraKey, KeyEngine, LimitError, Media, PromptEmbeds, Request

IMAGE = 151_655
SEPARATOR = 7
STEPS = 32
SEGMENTS = {"separator": [SEPARATOR]}
GUARD = {"placeholder_token_ids": [IMAGE]}
LEGACY = {"phase": "legacy"}


def engine_with(plugins=(), **settings):
    base = {"model": "m", "kv_dtype": "bf16", "chunk_size": 16, "legacy": {"vllm": False}}
    return KeyEngine(base | settings, plugins=plugins)


def in_a_row(count):
    return [Media(f"{n:064x}", 4 * n, 3) for n in range(count)]


def stacked(count, length):
    return [Media(f"{n:064x}", n, length - 2 * n) for n in range(count)]


class Scales:
    """An extra key for each entry of its field, which it reads anew every time."""

    name, covers = "scales", ("extra.scales",)

    def extra_keys(self, request):
        count = len(request.extra["scales"])
        return [ExtraKey(request.extra["scales"][n], 4 * n, 4 * n + 4) for n in range(count)]


class FirstToken:
    name, covers = "first_token", ()

    def extra_keys(self, request):
        return [ExtraKey(request.tokens[0])]


def keyed(engine, tokens, **identity):
    return lambda: engine.keys(Request(tokens, **identity)).digests


def legacy_keyed(engine, tokens, **identity):
    return lambda: engine.legacy_keys(Request(tokens, **identity)).texts()


def or_refused(work):
    def run():
        with suppress(LimitError):
            work()

    return run


def many_tags(count):
    return {f"t{n}": "x" * 100 for n in range(count)}


WHOLE = {
    "key tokens, by the hundred": lambda n: keyed(engine_with(), list(range(100 * n))),
    "key media": lambda n: keyed(engine_with(), [IMAGE] * 4 * n, mm=in_a_row(n)),
    "key segments, each with an image": lambda n: keyed(
        engine_with(**SEGMENTS), [1, 1, 1, SEPARATOR] * n, mm=in_a_row(n)
    ),
    "key a plugin's extra keys": lambda n: keyed(
        engine_with([Scales()], **SEGMENTS), [1, 1, 1, SEPARATOR] * n, extra={"scales": [2] * n}
    ),
    "guard overlapping media": lambda n: keyed(
        engine_with(**GUARD), [1] * 50 * n + [IMAGE] + [1] * 50 * n, mm=stacked(n, 100 * n)
    ),
    "legacy keys of overlapping media": lambda n: legacy_keyed(
        engine_with(), [1] * 8 * n, mm=stacked(n, 8 * n)
    ),
}

# No way of hashing these is linear, so past a size they are refused.
LIMITED = {
    "key segments under many tags": lambda n: keyed(
        engine_with(**SEGMENTS), [1, SEPARATOR] * n, tags=many_tags(n)
    ),
    "key segments under overlapping media": lambda n: keyed(
        engine_with(**SEGMENTS), [1, SEPARATOR] * n, mm=[Media("a", 0, 2 * n)] * n
    ),
    "spell legacy keys under many tags": lambda n: legacy_keyed(
        engine_with(), [1] * 16 * n, tags=many_tags(n)
    ),
}


def newest_keys(tracker):
    chains = tracker.plan.reads
    assert chains
    return [chain.for_shard(0)[-1] for chain in chains] + [chains[0].prefix(1).texts()]


def count_keys(tracker):
    return [len(chain) for chain in tracker.plan.reads]


def decode(tracker):
    tracker.extend([9])


def stream(tracker):
    at = tracker.token_count
    tracker.extend([IMAGE] * 3 + [SEPARATOR], mm=[Media(f"frame {at}", at, 3)])


def speculate(tracker):
    tracker.extend([9] * 16 + [SEPARATOR])
    count_keys(tracker)
    tracker.truncate(tracker.token_count - 16)


def stepping(step, request, size, read=newest_keys, plugins=(), **settings):
    """`STEPS` steps of a tracker, each with a look at its keys, and a cut that undoes them."""
    tracker = engine_with(plugins, **settings).track(request(size))
    start = tracker.token_count

    def run():
        for _ in range(STEPS):
            step(tracker)
            read(tracker)
        tracker.truncate(start)

    return run


def text(size):
    return Request([1] * 100 * size)


def frames(size):
    return Request([IMAGE, IMAGE, IMAGE, SEPARATOR] * size, mm=in_a_row(size))


def endless_media(size):
    return Request([IMAGE] * size + [1] * 16, mm=stacked(size, 2**31))


def embeddings(size):
    return Request([0] * 16 * size, prompt_embeds=PromptEmbeds([bytes(32)] * 16 * size))


def tagged(size):
    return Request([1] * 100, tags=many_tags(size))


def scaled(size):
    return Request([1] * 4 * size, extra={"scales": [2] * size})


TRACKED = {
    "decode": partial(stepping, decode, text),
    "decode in one long segment": partial(stepping, decode, text, read=count_keys, **SEGMENTS),
    "decode in one long partial chunk": partial(
        stepping, decode, text, partial_chunks=True, chunk_size=2**30
    ),
    "decode after many segments": partial(stepping, decode, frames, **SEGMENTS),
    "decode with legacy keys": partial(stepping, decode, text, **LEGACY),
    "decode with legacy keys under many tags": partial(
        stepping, decode, tagged, read=count_keys, **LEGACY
    ),
    "decode with legacy keys in one long segment": partial(
        stepping, decode, text, read=count_keys, **LEGACY, **SEGMENTS
    ),
    "decode with a plugin that reads a token": partial(
        stepping, decode, text, plugins=[FirstToken()]
    ),
    "stream media": partial(stepping, stream, frames, **GUARD),
    "stream media in segments": partial(stepping, stream, frames, **GUARD, **SEGMENTS),
    "stream media with legacy keys": partial(stepping, stream, frames, **LEGACY),
    "stream media with legacy segments": partial(stepping, stream, frames, **LEGACY, **SEGMENTS),
    "stream media beside a plugin's keys": partial(stepping, stream, scaled, plugins=[Scales()]),
    "speculate": partial(stepping, speculate, text),
    "speculate in one long segment": partial(
        stepping, speculate, text, read=count_keys, **SEGMENTS
    ),
    "speculate with legacy keys": partial(stepping, speculate, frames, **LEGACY),
    "speculate under overlapping media": partial(stepping, speculate, endless_media, **GUARD),
    "speculate after embeddings": partial(stepping, speculate, embeddings),
}
