import signal
import sys

import click

from keyengine.cli import options
from keyengine.cli.output import FAILED, progress_bar, warn
from keyengine.convert import run
from keyengine.convert.bodies import Bodies
from keyengine.convert.render import RenderClient
from keyengine.errors import ConfigError, RequestError, quote
from keyengine.logs.files import STANDARD_INPUT
from keyengine.request.content import adapter_digest

_MOST_NAMES_SHOWN = 10


@click.command()
@click.argument("names", nargs=-1, metavar="FILE...")
@click.option("--render", metavar="URL", help="A vLLM render server, started as the fleet was.")
@click.option(
    "--lora",
    "loras",
    multiple=True,
    metavar="NAME=FOLDER",
    help="The files that this LoRA had throughout. Once for each.",
)
@click.option(
    "--base-model",
    "base_models",
    multiple=True,
    metavar="NAME",
    help="A name of the base model that the render server does not list. Once for each.",
)
@click.option(
    "--fetch-media",
    is_flag=True,
    help="Let the server fetch media URLs, and declare that their content has not changed.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Bodies at the server at once.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 100),
    default=4,
    show_default=True,
    help="Further tries of a call that fails or is throttled.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 3600),
    default=60.0,
    show_default=True,
    help="Seconds to wait for each reply.",
)
@options.ignore_option
def convert(
    names: tuple[str, ...],
    render: str | None,
    loras: tuple[str, ...],
    base_models: tuple[str, ...],
    fetch_media: bool,
    concurrency: int,
    retries: int,
    timeout: float,
    ignore_fields: tuple[str, ...],
) -> None:
    """Write a request log to standard output, from what a stock fleet has.

    Each FILE, or folder of them, holds OpenAI chat or completion bodies, a batch file, or vLLM's
    own log. A line that cannot be converted is kept as an unknown writer, and the exit status is 1.
    """
    digests = _lora_digests(loras)
    if both := digests.keys() & set(base_models):
        raise click.UsageError(f"{quote(min(both))} is given as a LoRA and as the base model")
    files = options.open_logs(names or [STANDARD_INPUT]).files
    client = None
    if render is not None:
        client = RenderClient(render, connections=concurrency, retries=retries, timeout=timeout)
    bodies = Bodies(
        client,
        base_models=base_models,
        lora_digests=digests,
        fetch_media=fetch_media,
        waived=ignore_fields,
    )
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the log is marked
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, earlier))
    with progress_bar(enabled=not sys.stdout.isatty()) as show:
        summary = run.convert(files, bodies, sys.stdout.buffer, concurrency, show)
    _report(summary)
    if summary.unknown_writers or not summary.requests:
        sys.exit(FAILED)


def _lora_digests(loras: tuple[str, ...]) -> dict[str, str]:
    digests: dict[str, str] = {}
    for given in loras:
        name, _, folder = given.partition("=")
        if not (name and folder):
            raise click.UsageError(f"--lora is {quote(given)}; give NAME=FOLDER")
        try:
            digest = adapter_digest(folder)
        except RequestError as error:
            raise ConfigError(f"--lora: {error}") from None
        if digests.setdefault(name, digest) != digest:
            raise click.UsageError(f"--lora gives {quote(name)} two folders; give one")
    return digests


def _report(summary: run.Summary) -> None:
    for why, count in summary.causes.items():
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        warn(f"{summary.first_seen[why]}{more}: {why}")
    if names := sorted(summary.loras_by_name):
        shown = ", ".join(map(quote, names[:_MOST_NAMES_SHOWN]))
        more = ", ..." if len(names) > _MOST_NAMES_SHOWN else ""
        warn(
            f"taken for LoRAs, by name alone: {shown}{more}. Give --lora NAME=FOLDER so that an "
            "engine can hit their entries, or --base-model NAME for one that is no LoRA"
        )
    if summary.hiding_salts:
        warn(
            f"WARNING: for {summary.hiding_salts:,} request(s) vLLM's log shows neither a salt nor "
            "media, so they are written with none. If clients sent either, audit would miss wrong "
            "hits, and a migration could give one tenant's KV to others: convert the bodies instead"
        )
    if summary.with_media:
        warn(
            "media ids match the fleet's only if the render server has the same vLLM release, "
            "model path and processor options"
        )
    warn(f"{summary.requests:,} request(s), and {summary.unknown_writers:,} unknown writer(s)")
