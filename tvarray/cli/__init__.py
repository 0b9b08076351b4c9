"""The command line."""

import click

from tvarray.cli.commands.adapt import adapt
from tvarray.cli.commands.deconvolve import deconvolve
from tvarray.cli.commands.denoise import denoise
from tvarray.cli.commands.evaluate import evaluate
from tvarray.cli.commands.info import info
from tvarray.cli.commands.selftest import selftest
from tvarray.cli.commands.train import train
from tvarray.cli.console import CommandGroup


@click.group(
    cls=CommandGroup,
    commands=[denoise, deconvolve, adapt, train, evaluate, info, selftest],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="tvarray")
def main() -> None:
    """Remove noise and blur from images and volumes."""
