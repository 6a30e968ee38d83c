import click

from keyengine.cli import options
from keyengine.cli.output import print_json, print_table, size_text, warn
from keyengine.errors import ConfigError, RequestError
from keyengine.key import tenant_handle
from keyengine.stores import erasure, inventory
from keyengine.stores.state import read_state


@click.group(invoke_without_command=True)
@click.option("--store", "store_url", metavar="URL", help="A directory, or redis://HOST:PORT.")
@options.json_option
@click.pass_context
def store(context: click.Context, store_url: str | None, as_json: bool) -> None:
    """Count a store's entries and bytes by schema, namespace and tenant, or erase some."""
    if context.invoked_subcommand is not None:
        context.default_map = {
            "erase": {"as_json": as_json} | ({"store_url": store_url} if store_url else {})
        }
        return
    if store_url is None:
        raise click.UsageError("give --store")
    with options.store_at(store_url) as opened:
        groups = inventory.holdings(opened)
        version = read_state(opened).schema
    if as_json:
        print_json({"schema": version, "holdings": groups})
    else:
        print_holdings(groups)


def print_holdings(groups: list[inventory.Holding]) -> None:
    names = {None: "unrecognised", 1: "0 or 1", 2: "2"}
    rows = [
        [names[each.schema], each.namespace, each.tenant, each.entries, size_text(each.bytes)]
        for each in groups
    ]
    total = [sum(each.entries for each in groups), size_text(sum(each.bytes for each in groups))]
    headings = ["schema", "namespace or model", "tenant", ">entries", ">bytes"]
    print_table(headings, [*rows, ["all", "", "", *total]])


@store.command()
@options.store_option
@click.option(
    "--tenant", metavar="HANDLE", help="A tenant handle, as `keyengine store` lists them."
)
@click.option("--salt", help="The tenant's cache_salt, in place of its handle.")
@click.option("--namespace", metavar="ID", help="A namespace id.")
@options.yes_option
@options.json_option
def erase(
    store_url: str,
    tenant: str | None,
    salt: str | None,
    namespace: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete the schema 2 entries of one tenant, one namespace, or a tenant in a namespace."""
    if salt is not None:
        if tenant is not None or not salt:
            raise click.UsageError("give either --tenant or a --salt that is not empty")
        try:
            tenant = tenant_handle(salt)
        except RequestError as error:
            raise click.UsageError(str(error)) from None
    try:
        erasure.check_id("--tenant", tenant, erasure.TENANT_DIGITS)
        erasure.check_id("--namespace", namespace, erasure.NAMESPACE_DIGITS)
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    with options.store_at(store_url) as opened:
        erased = erasure.erase(opened, tenant=tenant, namespace=namespace, dry_run=True)
        if erased.entries:
            options.confirm(
                f"Erase {erased.entries:,} entries ({size_text(erased.bytes)})?", yes=yes
            )
            erased = erasure.erase(opened, tenant=tenant, namespace=namespace)
        legacy = sum(each.entries for each in inventory.holdings(opened) if each.schema == 1)
    if as_json:
        print_json({"erased": erased, "legacy_entries_left": legacy})
        return
    print(f"Erased {erased.entries:,} entries ({size_text(erased.bytes)}).")
    if legacy:
        warn(f"{legacy:,} legacy entries remain and may hold the same KV; see `migrate prune`")
