"""Faults to plant in the library, to show that the soak would see them.

Each wraps one of the library's classes, and changes the arguments on their way in.
"""

from functools import partial
from types import SimpleNamespace

import numpy


def planted(library, fault):
    name, wrapper = fault
    return SimpleNamespace(**vars(library) | {name: wrapper(getattr(library, name))})


def arguments(name, change):
    return name, lambda real: lambda *given, **named: real(*change(*given), **named)


def field(name, change):
    def wrapper(real, tokens, **fields):
        if name in fields:
            fields[name] = change(fields[name])
        return real(tokens, **fields)

    return "Request", lambda real: partial(wrapper, real)


def tokens(change):
    return arguments("Request", lambda ids: [change(ids)])


def settings(change):
    return arguments("KeyEngine", lambda config: [config | change(config)])


def tracker_step(name, step):
    def wrapper(real, *given, **named):
        engine = real(*given, **named)

        def track(request):
            tracker = engine.track(request)
            setattr(tracker, name, partial(step, tracker, getattr(tracker, name)))
            return tracker

        return SimpleNamespace(keys=engine.keys, track=track)

    return "KeyEngine", lambda real: partial(wrapper, real)


def lora(change):
    def wrapper(real, name, digest=None, start=0):
        return real(*change(name, digest, start))

    return "LoRA", lambda real: partial(wrapper, real)


def rows_as_bytes(real):
    def from_array(rows, mask):
        return real.from_array(numpy.ascontiguousarray(rows).view("uint8"), mask)

    return SimpleNamespace(from_array=from_array)


def cut_but_keep_media(tracker, truncate, count):
    later = [item for item in tracker.request.mm if item.offset >= count]
    truncate(count)
    type(tracker).extend(tracker, [], later)


def numbered(items):
    return [
        type(item)(f"{number} {item.identifier}", item.offset, item.length)
        for number, item in enumerate(items)
    ]


WRONG_HITS = {
    "a media id cut to its end": arguments("Media", lambda label, *rest: [label[-4:], *rest]),
    "a media length lost": arguments("Media", lambda label, offset, *_: [label, offset, 1]),
    "equal items counted once": field("mm", lambda items: list(dict.fromkeys(items))),
    "a LoRA's digest taken for a name": lora(lambda name, digest, at: [digest or name, None, at]),
    "a LoRA that starts a token late": lora(lambda name, digest, at: [name, digest, at + 1]),
    "a salt lost": field("cache_salt", lambda salt: None),
    "a tag from request_configs lost": field("request_configs", lambda configs: None),
    "the dtype of embeddings lost": ("PromptEmbeds", rows_as_bytes),
    "an extra key's end lost": arguments("ExtraKey", lambda value, start, end=None: [value, start]),
    "a token's top bit lost": tokens(lambda ids: numpy.array(ids, "uint32") & 2**31 - 1),
    "the namespace's values lost": settings(lambda c: {"namespace": dict.fromkeys(c["namespace"])}),
    "the layout lost": settings(lambda config: {"layout": {}}),
    "streamed media lost": tracker_step("extend", lambda _, extend, ids, media: extend(ids)),
}
NEEDLESS_MISSES = {
    "the order of media keyed": field("mm", numbered),
    "a legacy id keyed": arguments("Media", lambda label, at, n, old: [label + (old or ""), at, n]),
    "a LoRA's name beside its digest": lora(
        lambda name, digest, at: [name, digest and name + digest, at]
    ),
    "a LoRA keyed from token 0": lora(lambda name, digest, at: [name, digest]),
    "an empty salt keyed": field("cache_salt", lambda salt: "none" if salt == "" else salt),
    "a dtype's spelling keyed": settings(lambda c: {"model": c["model"] + c["kv_dtype"]}),
    "a byte order misread": tokens(
        lambda ids: ids.view("<u4") if getattr(ids, "dtype", "") == ">u4" else ids
    ),
    "media kept past a cut": tracker_step("truncate", cut_but_keep_media),
}
WRONG_SPANS = {"a tail with no key": settings(lambda config: {"partial_chunks": False})}
