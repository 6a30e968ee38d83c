"""What a program can do with the public names of `keyengine.stores` alone."""

import importlib
import inspect
import typing

import pytest

from keyengine import ConfigError, Request, StoreError, tenant_handle
from keyengine.migration import Judge
from keyengine.stores import Entry, Store, StoredName, StoreReader, erase, lookup, open_store
from support import make_engine

ENGINE = make_engine(chunk_size=4)


class NamesInMemory(StoreReader):
    url = "memory"

    def __init__(self, names):
        self._names = set(names)

    def contains(self, names):
        return [name in self._names for name in names]

    def find(self, names, forms=None):
        return [Entry(name, "", 2) if name in self._names else None for name in names]

    def read(self, entry):
        return b"kv"


def test_a_lookup_needs_only_a_reader():
    keys = ENGINE.keys(Request(range(12)))
    reader = NamesInMemory(ENGINE.stored_names(keys.prefix(2)))
    assert lookup(ENGINE, reader, [keys]).tokens == 8
    assert [reader.get(name) for name in keys.texts()] == [b"kv", b"kv", None]


def our_classes(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("keyengine"):
        yield annotation
    for argument in typing.get_args(annotation):
        for each in argument if isinstance(argument, list) else [argument]:
            yield from our_classes(each)


def test_every_type_that_a_store_or_a_judge_mentions_is_exported():
    packages = map(
        importlib.import_module, ["keyengine", "keyengine.stores", "keyengine.migration"]
    )
    exported = [getattr(package, name) for package in packages for name in package.__all__]
    methods = [
        method
        for interface in (Store, Judge)
        for name, method in inspect.getmembers(interface, inspect.isfunction)
        if not name.startswith("_")
    ]
    mentioned = {
        found
        for annotated in (*methods, Entry, StoredName)
        for annotation in typing.get_type_hints(annotated).values()
        for found in our_classes(annotation)
    }
    assert StoredName in mentioned
    assert [each for each in mentioned if each not in exported] == []
    [outcome] = typing.get_args(typing.get_type_hints(Store.copy)["return"])
    assert outcome in exported


@pytest.fixture
def filled(any_store_url):
    """Two entries for each of two tenants, under each of two models."""
    with open_store(any_store_url) as store:
        for engine in (ENGINE, ENGINE.derive(model="org/other")):
            for salt in ("acme", "zeta"):
                for name in engine.keys(Request(range(8), cache_salt=salt)).texts():
                    store.put(name, b"kv")
        yield store


def owners(store):
    return {(name.namespace == ENGINE.namespace_id, name.tenant) for _, name in store.scan()}


def test_erasing_takes_only_what_is_named(filled):
    acme, zeta = map(tenant_handle, ("acme", "zeta"))
    assert erase(filled, salt="acme", dry_run=True).entries == 4
    assert erase(filled, salt="acme", namespace=ENGINE.namespace_id).entries == 2
    assert owners(filled) == {(True, zeta), (False, acme), (False, zeta)}
    assert erase(filled, namespace=ENGINE.namespace_id).entries == 2
    assert erase(filled, tenant=zeta).entries == 2
    assert owners(filled) == {(False, acme)}


def test_an_unclear_call_or_a_running_migration_erases_nothing(filled):
    unclear = [{}, {"salt": ""}, {"tenant": "acme"}, {"namespace": "org/vlm"}]
    for arguments in [*unclear, {"salt": "acme", "tenant": tenant_handle("zeta")}]:
        with pytest.raises(ConfigError) as refusal:
            erase(filled, **arguments)
        assert "acme" not in str(refusal.value)
    with filled.lock(), pytest.raises(StoreError, match="another keyengine process"):
        erase(filled, salt="acme")
    assert len(list(filled.scan())) == 8
