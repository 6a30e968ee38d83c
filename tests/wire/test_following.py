"""A server and its clients follow the config that an engine keeps current."""

from contextlib import closing

import pytest
from publishing import publish

from keyengine import IdentityError, KeyEngine, Request
from keyengine.adapters.vllm import PublishedConfig
from keyengine.wire import Client, MismatchError, UnavailableError
from support import write_config
from wire.kit import PROMPT, SMALL, Joined, fill

ASKED = Request(PROMPT)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "resolved.toml"


@pytest.fixture
def publisher(file, store):
    """Its version "1" has stored the whole prompt, and "2" has stored one chunk."""
    with closing(publish(file, SMALL)) as publisher:
        for version, chunks in [("2", 1), ("1", 4)]:
            publisher.name_weights(version)
            engine = KeyEngine(file)
            fill(engine, store, engine.keys(ASKED), chunks)
        yield publisher


@pytest.mark.parametrize("threads", ["0", "2"])
def test_a_server_reports_only_hits_of_the_present_weights(serve, publisher, file, threads):
    service = serve("--threads", threads, config=file)
    with (
        Client(PublishedConfig(file), service.endpoint, timeout=30) as following,
        Client(KeyEngine(file), service.endpoint, timeout=30) as fixed,
    ):
        old_keys = KeyEngine(file).keys(ASKED)
        assert following.lookup(ASKED).tokens == fixed.lookup(old_keys).tokens == 16

        publisher.name_weights(None)
        for client in (following, fixed):
            with pytest.raises(IdentityError, match="no version names"):
                client.lookup(ASKED)
        assert following.stats().refusals == {"weights_unknown": 2}

        publisher.name_weights("2")
        assert following.lookup(ASKED).tokens == 4
        for client, query in [(fixed, ASKED), (following, old_keys)]:
            with pytest.raises(MismatchError, match="namespace"):
                client.lookup(query)
    assert f"now serving namespace {KeyEngine(file).namespace_id}" in service.log


def test_a_server_starts_during_an_update_and_keeps_its_flags(serve, publisher, file):
    publisher.name_weights(None)
    service = serve("--chunk-size", "8", config=file)
    assert "serving no namespace" in service.log
    publisher.name_weights("1")
    with Client(KeyEngine(file).derive(chunk_size=8), service.endpoint, timeout=30) as client:
        assert client.lookup(ASKED).tokens == 0


def test_a_config_that_no_engine_wrote_is_read_once(serve, engine):
    service = serve()
    write_config(service.config, SMALL | {"revision": "edited"})
    with Client(engine, service.endpoint, timeout=30) as client:
        assert client.lookup(ASKED).tokens == 0


def test_no_lookup_is_answered_while_the_file_is_withdrawn(publisher, file, store):
    joined = Joined(KeyEngine(file), PublishedConfig(file), store)
    away = file.rename(file.with_name("away"))
    with pytest.raises(UnavailableError, match="cannot follow"):
        joined.lookup(ASKED)
    assert joined.stats().refusals == {"unpublished": 1}
    away.rename(file)
    assert joined.lookup(ASKED).tokens == 16


def test_a_queued_call_is_answered_under_the_engine_that_it_was_read_under(publisher, file, store):
    joined = Joined(KeyEngine(file), PublishedConfig(file), store)
    call = joined.caller.lookup(ASKED)
    queued = joined.handler.read(call.frames)
    publisher.name_weights("2")
    joined.handler.read(call.frames)
    assert joined.caller.read(call, joined.handler.answer(queued)).tokens == 16
