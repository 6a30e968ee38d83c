import click

from keyengine.cli import options
from keyengine.cli.erase import erase
from keyengine.cli.output import print_json, print_table, size_text
from keyengine.stores import inventory
from keyengine.stores.state import read_state


@click.group(invoke_without_command=True)
@click.option(
    "--store", "store_url", metavar="URL", help="A directory, redis://HOST:PORT or s3://BUCKET."
)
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


store.add_command(erase)
