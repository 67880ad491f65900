"""The commands that read recordings."""

from pathlib import Path

import click

import hsvt_deploy
from hsvt_deploy.cli.plumbing import PATH, Command, echo_facts, json_flag


@click.command(cls=Command)
@click.argument("path", type=PATH, required=False)
@click.option("--size", metavar="[tiny|small|base]", help="Describe this architecture at 304x240 with two classes.")
@json_flag
def inspect(path: Path | None, size: str | None, as_json: bool) -> None:
    """Describe a recording, label file, checkpoint or bundle."""
    if path and not size:
        echo_facts(hsvt_deploy.inspect(path), as_json)
    elif size and not path:
        echo_facts(hsvt_deploy.inspect_architecture(size), as_json)
    else:
        raise click.UsageError("give either PATH or --size")


COMMANDS = [inspect]
