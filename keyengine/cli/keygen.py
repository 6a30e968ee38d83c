import click

from keyengine.errors import printable
from keyengine.wire.curve import write_keys


@click.command()
@click.argument("name")
def keygen(name: str) -> None:
    """Make CURVE keys for a server or a client: NAME.key to share, and NAME.key_secret to keep.

    \b
      keyengine keygen server; keyengine keygen router
      keyengine serve ... --key server.key_secret --allow-client router.key
      keyengine lookup ... --key router.key_secret --server-key server.key
    """
    public, secret = write_keys(name)
    print(f"public key: {printable(public)}\nsecret key: {printable(secret)}")
