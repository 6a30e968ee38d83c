"""`keyengine store erase`: the store, the sources of what was promoted, and MP servers' memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

import click
from msgspec import Struct, field

from keyengine._util.batches import batched
from keyengine.cli import options
from keyengine.cli.output import FAILED, print_json, size_text, warn
from keyengine.errors import ConfigError, MigrationError, RequestError, StoreError
from keyengine.key import tenant_handle
from keyengine.migration.journal import every_promotion
from keyengine.stores import Entry, Store, Tally, erasure, read_name
from keyengine.stores.erasure import Owners
from keyengine.stores.inventory import delete_counting, holdings
from keyengine.stores.mp_memory import MPServerMemory

_NEVER_REACHED = (
    "the engines' own prefix caches, and the memory and local disk of LMCache inside them: "
    "restart the engines, and empty that disk",
    "other stores, backups and request logs",
)


class _Report(Struct):
    erased: Tally = field(default_factory=Tally)
    legacy_entries_left: int = 0
    mp_servers_emptied: list[str] = []
    not_reached: list[str] = []
    failures: list[str] = []

    @contextmanager
    def going_on_after_a_failure(self) -> Iterator[None]:
        try:
            yield
        except (StoreError, MigrationError) as error:
            self.failures.append(str(error))


@click.command()
@options.store_option
@click.option(
    "--tenant",
    "tenants",
    multiple=True,
    metavar="HANDLE",
    help="A tenant handle, as `keyengine store` lists them. Once for each.",
)
@click.option(
    "--salt",
    "salts",
    multiple=True,
    help="A tenant's cache_salt, in place of its handle. Once for each.",
)
@click.option(
    "--namespace", "namespaces", multiple=True, metavar="ID", help="A namespace id. Once for each."
)
@click.option(
    "--mp-server",
    "addresses",
    multiple=True,
    metavar="URL",
    help="Also empty the memory of the LMCache MP server at http://HOST:PORT. Once for each.",
)
@options.yes_option
@options.json_option
def erase(
    store_url: str,
    tenants: tuple[str, ...],
    salts: tuple[str, ...],
    namespaces: tuple[str, ...],
    addresses: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Delete the entries of tenants, of namespaces, or of tenants in namespaces."""
    outer = click.get_current_context().parent
    if outer is not None and outer.params.get("store_url") not in (None, store_url):
        raise click.UsageError("--store is given twice; erase one store at a time")
    owners = _owners(tenants, salts, namespaces)
    servers = list(map(MPServerMemory, dict.fromkeys(addresses)))
    report = _Report()
    with options.store_at(store_url) as store:
        _confirm(store, owners, servers, yes=yes)
        for server in servers:  # first too, so that none writes an entry back afterwards
            with suppress(StoreError):
                server.clear()
        _erase_store(store, owners, report)
        for server in servers:
            with report.going_on_after_a_failure():
                server.clear()
                report.mp_servers_emptied.append(server.url)
        _name_the_rest(store, owners, report, has_servers=bool(servers))
    if as_json:
        print_json(report)
    else:
        _print(report)
    if report.failures:
        sys.exit(FAILED)


def _owners(
    tenants: tuple[str, ...], salts: tuple[str, ...], namespaces: tuple[str, ...]
) -> Owners:
    if salts and (tenants or not all(salts)):
        raise click.UsageError("give either --tenant or a --salt that is not empty")
    if not (tenants or salts or namespaces):
        raise click.UsageError("name a tenant or a namespace to erase")
    try:
        for tenant in tenants:
            erasure.check_id("--tenant", tenant, erasure.TENANT_DIGITS)
        for namespace in namespaces:
            erasure.check_id("--namespace", namespace, erasure.NAMESPACE_DIGITS)
        handles = tenants or filter(None, map(tenant_handle, salts))
        return Owners(frozenset(handles), frozenset(namespaces))
    except (ConfigError, RequestError) as error:
        raise click.UsageError(str(error)) from None


def _confirm(store: Store, owners: Owners, servers: list[MPServerMemory], *, yes: bool) -> None:
    if yes:
        return
    entries = chain(_promoted_from(store, owners, _Report()), owners.entries_in(store))
    doomed = delete_counting(store, entries, dry_run=True)
    if doomed.entries or servers:
        memory = f", and empty the memory of {len(servers)} MP server(s)" if servers else ""
        question = f"Erase {doomed.entries:,} entries ({size_text(doomed.bytes)}){memory}?"
        options.confirm(question, yes=False)


def _erase_store(store: Store, owners: Owners, report: _Report) -> None:
    with store.lock():
        sources = list(_promoted_from(store, owners, report))
        report.erased = owners.delete_from(store, also=sources)
        with report.going_on_after_a_failure():
            owners.delete_history_of(store, also=sources)


def _promoted_from(store: Store, owners: Owners, report: _Report) -> Iterator[Entry]:
    """The legacy entries that a migration gave to these tenants, though their names show none.

    A namespace alone keeps its sources, so that its migration can start over.
    """
    sources: set[tuple[str, str]] = set()
    with report.going_on_after_a_failure():
        for made in chain.from_iterable(every_promotion(store) if owners.tenants else ()):
            if owners.own(read_name(made.target)) and not owners.own(read_name(made.source)):
                sources.add((made.source, made.source_form))
    for batch in batched(sources, 1000):
        names, forms = zip(*batch, strict=True)
        yield from filter(None, store.find(names, forms))


def _name_the_rest(store: Store, owners: Owners, report: _Report, *, has_servers: bool) -> None:
    report.legacy_entries_left = sum(each.entries for each in holdings(store) if each.schema == 1)
    notes = report.not_reached
    if report.legacy_entries_left:
        notes.append(
            f"{report.legacy_entries_left:,} legacy entries remain and may hold the same KV; see "
            "`migrate prune`"
        )
    servers = "other MP servers" if has_servers else "LMCache's MP servers"
    notes.append(f"the memory of {servers}, which go on serving it: give --mp-server for each")
    notes += _NEVER_REACHED
    if owners.tenants and any(name.startswith("journal-") for name in store.record_names()):
        notes.append("a migration's journal: it holds no KV, but legacy names, with salts and tags")
    if owners.tenants and store.room().may_evict_records:
        notes.append(
            "a later `migrate apply`, if Redis evicts the record of this erasure, as its "
            "maxmemory-policy allows"
        )


def _print(report: _Report) -> None:
    print(f"Erased {report.erased.entries:,} entries ({size_text(report.erased.bytes)}).")
    for url in report.mp_servers_emptied:
        print(f"Emptied the memory of the MP server {url}.")
    for note in report.not_reached:
        warn(f"not reached: {note}")
    for failure in report.failures:
        warn(f"error: {failure}")
