"""`keyengine store erase`: everywhere that it can reach, for good, and it names the rest."""

import json
import socket

import pytest

from keyengine import Request, tenant_handle
from keyengine.stores import erase, open_store
from keyengine.stores.erasures import read_erasures
from migrate.fleet import Deployment, StockWriter
from stores.kit import P, legacy_names, names_of
from support import run_cli

SALTS = ("acme", "globex", "zeta")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


def erased_by_command(url, *arguments, status=0):
    done = run_cli("store", "erase", "--store", url, "--yes", "--json", *arguments, status=status)
    return json.loads(done.stdout)


def tenants_in(url):
    return {name.tenant for _, name in open_store(url).scan()}


def test_every_salt_that_is_given_is_erased(folder):
    store = open_store(folder)
    for salt in SALTS:
        store.put(names_of(Request(P, cache_salt=salt))[0], b"kv")
    report = erased_by_command(folder, "--salt", "acme", "--salt", "globex")
    assert report["erased"]["entries"] == 2 and tenants_in(folder) == {tenant_handle("zeta")}
    assert any("--mp-server" in note for note in report["not_reached"])
    twice = ["store", "--store", folder.parent, "erase", "--store", folder, "--salt", "zeta"]
    assert "twice" in run_cli(*twice, "--yes", status=2).stderr


@pytest.mark.parametrize("path", ["inprocess", "mp"])
def test_neither_the_tenant_s_old_entries_nor_a_later_apply_bring_it_back(
    any_store_url, tmp_path, path
):
    records = [{"tokens": [n, *range(15)], "cache_salt": salt} for n, salt in enumerate(SALTS)]
    site = Deployment(
        any_store_url, tmp_path, records, target=f"lmcache-{path}", legacy={"path": path}
    )
    site.apply()
    store = open_store(site.url)
    old = [site.engine.stored_names(site.engine.legacy_keys(each)) for each in site.requests]
    report = erased_by_command(site.url, "--salt", "acme")
    assert (report["erased"]["entries"], report["legacy_entries_left"]) == (4, 4)
    assert [any(store.contains(names)) for names in old] == [False, True, True]
    assert site.migration().verify().passed
    site.writer.write(dict.fromkeys(old[0], b"from a backup"))
    site.migration().rollback()
    site.apply()
    assert [any(site.cached(each)) for each in site.requests] == [False, True, True]


def test_an_erasure_before_any_migration_counts_too(folder, tmp_path):
    site = Deployment(folder, tmp_path, [{"tokens": P, "cache_salt": "acme"}])
    said = run_cli("store", "erase", "--store", folder, "--salt", "acme")
    assert "Erased 0 entries" in said.stdout and "10 legacy entries remain" in said.stderr
    site.apply()
    assert not any(site.cached(site.requests[0]))


def test_erasing_a_namespace_leaves_its_migration_free_to_start_over(folder, tmp_path):
    site = Deployment(folder, tmp_path, [{"tokens": P, "cache_salt": "acme"}])
    site.apply()
    report = erased_by_command(folder, "--namespace", site.engine.namespace_id)
    assert (report["erased"]["entries"], report["legacy_entries_left"]) == (10, 10)
    site.apply()
    assert all(site.cached(site.requests[0]))


def test_the_record_covers_what_was_named_and_holds_no_salt(folder):
    store, acme, zeta = open_store(folder), tenant_handle("acme"), tenant_handle("zeta")
    one, other = "1" * 16, "2" * 16
    erase(store, salt="globex", dry_run=True)
    assert not read_erasures(store)
    erase(store, salt="acme")
    erase(store, salt="zeta", namespace=one)
    asked = [(acme, other), (zeta, one), (zeta, other), (None, one)]
    assert [read_erasures(store).covers(*each) for each in asked] == [True, True, False, False]
    assert "acme" not in "".join(store.record_names())


def test_an_empty_file_that_names_the_tenant_goes_too(folder):
    StockWriter(folder, "mp").write({legacy_names("mp", cache_salt="acme")[0]: b""})
    assert erase(open_store(folder), salt="acme").entries == 1 and not list(folder.glob("*acme*"))


def test_a_server_that_cannot_be_reached_is_named_and_the_store_is_erased_anyway(folder):
    open_store(folder).put(names_of(Request(P, cache_salt="acme"))[0], b"kv")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        report = erased_by_command(folder, "--salt", "acme", "--mp-server", address, status=1)
    [failure] = report["failures"]
    assert address in failure and report["mp_servers_emptied"] == [] and not tenants_in(folder)
    wrong = ["--salt", "acme", "--mp-server", f"tcp://{address}"]
    assert "--http-port" in run_cli("store", "erase", "--store", folder, *wrong, status=2).stderr
