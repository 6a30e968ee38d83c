import ctypes
import sys
from array import array

import numpy
import pytest
import torch

from keyengine import LimitError, LoRA, Media, PromptEmbeds, Request, RequestError
from keyengine.request import tokens

IDS = [0, 1, 2, 100, 127, 5, 6, 7] * 20
INTEGERS = [order + kind + size for order in "<>" for kind in "iu" for size in "1248"]


@pytest.fixture(autouse=True, params=["C", "Python"])
def _packer(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(tokens, "PACKS_IN_C", False)


@pytest.mark.parametrize(
    "form",
    [
        tuple(IDS),
        list(numpy.array(IDS)),
        *(array(code, IDS) for code in "bBhHiIlLqQ"),
        *(numpy.array(IDS, dtype) for dtype in INTEGERS),
        numpy.repeat(IDS, 3)[::3],
        numpy.array(IDS[::-1], ">i4")[::-1],
        numpy.frombuffer(b"x" + array("q", IDS).tobytes(), numpy.int64, offset=1),
        *(torch.tensor(IDS, dtype=dtype) for dtype in (torch.int32, torch.int64, torch.uint8)),
        torch.tensor([IDS, IDS]).t().contiguous()[:, 1],
        (ctypes.c_int32.__ctype_be__ * len(IDS))(*IDS),
    ],
    ids=lambda form: f"{type(form).__name__}-{getattr(form, 'dtype', '')}",
)
def test_every_form_reads_as_the_same_ids(form):
    assert Request(form).tokens.tolist() == IDS


@pytest.mark.parametrize("form", [list, numpy.array, torch.tensor, lambda ids: array("I", ids)])
def test_the_widest_ids_survive(form):
    ids = [2**30 - 1, 2**30, 2**31, 2**32 - 1]
    assert Request(form(ids)).packed_tokens == b"".join(n.to_bytes(4, "little") for n in ids)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, -1], r"tokens\[1\] is -1; ids run from 0"),
        ([*IDS, 2**32], r"tokens\[160\] is 4294967296"),
        ([2**64 + 5, *IDS], r"tokens\[0\] is 18446744073709551621"),
        ([10**5000], "an integer of 16610 bits"),
        ([1, 2.0], r"tokens\[1\] is 2.0 \(float\)"),
        ([1, True], r"tokens\[1\] is True \(bool\)"),
        ([numpy.True_], r"tokens\[0\].*bool"),
        ([1, None], r"tokens\[1\] is None"),
        ([[1, 2]], "one flat sequence"),
        *(
            (numpy.array([3, -1], dtype), r"tokens\[1\] is -1")
            for dtype in INTEGERS
            if "i" in dtype
        ),
        (numpy.array([2**32]), r"tokens\[0\] is 4294967296"),
        (numpy.array([2**63], numpy.uint64), "9223372036854775808"),
        (numpy.array([1.0]), "dtype float64"),
        (numpy.array([True]), "dtype bool"),
        (numpy.array([1], object), "dtype object"),
        (numpy.array([1], "M8[s]"), "of type ndarray"),
        (numpy.ma.array([1, 2], mask=[0, 1]), "MaskedArray"),
        (numpy.ones((1, 4), int), r"shape \(1, 4\)"),
        (numpy.int64(4), r"shape \(\)"),
        (torch.ones(1, 4, dtype=torch.int64), r"shape \(1, 4\)"),
        (torch.ones(4, dtype=torch.bfloat16), "dtype torch.bfloat16"),
        (torch.ones(4, dtype=torch.bool), "dtype torch.bool"),
        (torch.ones(4, dtype=torch.int64, device="meta"), "cannot be read"),
        (array("f", [1]), "dtype 'f'"),
        (b"\1\0\0\0", "of type bytes"),
        (memoryview(b"\1\0\0\0"), "of type memoryview"),
        ("1 2 3", "of type str"),
        ({1, 2}, "of type set"),
        (None, "of type NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tokens_are_refused_by_name(given, message):
    with pytest.raises(RequestError, match=message):
        Request(given)


def test_the_request_is_a_snapshot_and_leaves_its_input_alone():
    ids, tags, nested = numpy.array(IDS), {"a": 1}, [1]
    request = Request(ids, tags=tags, extra={"x": nested})
    assert ids.tolist() == IDS
    ids[0], tags["a"], nested[0] = 9, 2, 2
    assert request == Request(IDS, tags={"a": 1}, extra={"x": [1]})
    assert request != request.replace(tags={"a": True})


def test_packing_leaks_no_reference_and_releases_the_buffer():
    number, buffer = 10**6 + len(IDS), array("i", [1, -1])
    before = sys.getrefcount(number), sys.getrefcount(buffer)
    for _ in range(100):
        Request([number] * 100)
        with pytest.raises(RequestError):
            Request(buffer)
    assert (sys.getrefcount(number), sys.getrefcount(buffer)) == before
    buffer.append(3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Request(numpy.broadcast_to(1, 2**24 + 1)), LimitError, "16,777,216"),
        (lambda: Request([], mm=[Media("a", 0, 1)] * 65_537), LimitError, "65,536"),
        (lambda: Request([], cache_salt="é" * 2049), LimitError, "cache_salt.*4 KiB"),
        (lambda: Request([], tags={"a": "x" * 4097}), LimitError, "tag 'a'.*4 KiB"),
        (lambda: LoRA("x" * 4097), LimitError, "lora name.*4 KiB"),
        (lambda: Media("a", -1, 4), RequestError, "media offset is -1"),
        (lambda: Media("a", 0, -4), RequestError, "media length is -4"),
        (lambda: Media("a", 0, 0), RequestError, "media length is 0"),
        (lambda: Media("a", 1.0, 4), RequestError, "media offset is 1.0"),
        (lambda: Media("a", True, 4), RequestError, "media offset is True"),
        (lambda: Media("", 0, 4), RequestError, "media identifier is empty"),
        (lambda: Media("\ud800", 0, 4), RequestError, "lone surrogate"),
        (lambda: LoRA("a", start=-1), RequestError, "lora start is -1"),
        (lambda: LoRA("a", digest=""), RequestError, "lora digest is empty"),
        (lambda: Request([], lora=1), RequestError, "never a slot number"),
        (lambda: Request([], cache_salt=0), RequestError, "cache_salt is of type int"),
        (lambda: Request([], mm=Media("a", 0, 1)), RequestError, "a list of Media"),
        (lambda: Request([], tags=["a"]), RequestError, "tags is of type list"),
        (lambda: Request([], tags={"a": float("nan")}), RequestError, "NaN"),
        (
            lambda: Request([], tags={"a": "1"}, request_configs={"lmcache.tag.a": "2"}),
            RequestError,
            "tag 'a' has one value",
        ),
        (lambda: Request([], prompt_embeds=numpy.ones(4)), RequestError, r"shape \(4,\)"),
        (lambda: PromptEmbeds.from_array(numpy.ones((2, 2)), [1]), RequestError, "1 entries"),
        (lambda: PromptEmbeds(None), RequestError, "from_array"),
        (lambda: Request(range(10**30)), LimitError, "16,777,216"),
        (lambda: Request.from_packed(b"abc"), RequestError, "3 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_identity_is_refused_by_name(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_the_limits_themselves_are_allowed():
    request = Request(numpy.broadcast_to(1, 2**16), mm=[Media("x" * 4096, 0, 1)] * 65_536)
    assert len(request.mm) == len(request.tokens)
    assert Media("a", numpy.int64(3), 1) == Media("a", 3, 1)
