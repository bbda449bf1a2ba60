"""`mmsub fetch`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mmsub.cli.options import OverwriteOption


def register(app: typer.Typer) -> None:
    @app.command()
    def fetch(
        name: Annotated[
            str,
            typer.Argument(help="A cBioPortal study's ID, or tcga_brca for its PAM50 cohort."),
        ] = "tcga_brca",
        out: Annotated[
            Path | None, typer.Option(help="The folder to write to. By default, NAME.")
        ] = None,
        label: Annotated[str, typer.Option(help="The column that holds the classes.")] = "SUBTYPE",
        url: Annotated[
            str | None, typer.Option(help="A mirror that serves each study as ID.tar.gz.")
        ] = None,
        sha256: Annotated[
            list[str] | None, typer.Option(help="The checksum that each archive must have.")
        ] = None,
        overwrite: OverwriteOption = False,
    ) -> None:
        """Download a public cBioPortal study, and write a study file and a data file for it."""
        from mmsub.drafting.cbioportal import fetch

        study, data = fetch(
            name, out=out, label=label, url=url, sha256=sha256 or (), overwrite=overwrite
        )
        command = ["mmsub", "evaluate", str(study), "--data", str(data), "--out", "results"]
        typer.echo(f"Wrote {study} and {data}. Next:\n  {shlex.join(command)}")
