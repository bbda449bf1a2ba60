"""The `mmsub` command. The library and the three applications each add their subcommands."""

import importlib
import logging
import pkgutil
import sys
from importlib.metadata import entry_points
from typing import Annotated

import typer
import typer.core

import mmsub.cli.commands
from mmsub._util.errors import MmsubError
from mmsub._version import __version__


def build_app() -> typer.Typer:
    """Call `register(app)` of every public module in the packages of commands."""
    # Plain help is quicker, and typer would still escape its brackets for rich.
    typer.core.HAS_RICH = False
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_main_options)
    applications = [point.load() for point in entry_points(group="mmsub.commands")]
    for package in (*reversed(applications), mmsub.cli.commands):
        for module in pkgutil.iter_modules(package.__path__):
            if not module.name.startswith("_"):
                importlib.import_module(f"{package.__name__}.{module.name}").register(app)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mmsub {__version__}")
        raise typer.Exit


def _main_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train one cancer-subtyping model across hospitals, without sharing a patient's record.

    Research software, not a medical device.
    """


def main() -> None:
    log = logging.getLogger("mmsub")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        build_app()()
    except MmsubError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
