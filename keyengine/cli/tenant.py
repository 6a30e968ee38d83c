import sys
from collections.abc import Iterator

import click

from keyengine.errors import RequestError
from keyengine.key import tenant_handle


@click.command()
@click.option("--salt", help="A cache_salt. Other users can read it in the list of processes.")
def tenant(salt: str | None) -> None:
    """Print the tenant handle of a cache_salt, which is the same under every config.

    Without --salt, it reads one salt from each line of standard input, or asks for one.
    """
    salts = list(_read_salts()) if salt is None else [salt]
    if not salts:
        raise click.UsageError("give a salt, on standard input or with --salt")
    # All or nothing: a script pairs the lines of the output with those of the input.
    handles = [_handle_of(each, number) for number, each in enumerate(salts, 1)]
    print(*handles, sep="\n")


def _read_salts() -> Iterator[str]:
    if sys.stdin.isatty():
        yield click.prompt("cache_salt", hide_input=True, err=True)
        return
    for line in sys.stdin.buffer:
        yield line.removesuffix(b"\n").removesuffix(b"\r").decode(errors="surrogateescape")


def _handle_of(salt: str, number: int) -> str:
    try:
        handle = tenant_handle(salt)
    except RequestError as error:
        raise click.UsageError(f"salt {number}: {error}") from None
    if handle is None:
        raise click.UsageError(f"salt {number} is empty, and a request with no salt has no handle")
    return handle
