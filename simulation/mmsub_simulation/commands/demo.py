"""`mmsub demo`."""

from pathlib import Path

import typer

from mmsub.commands._options import OutFolderOption, OverwriteOption
from mmsub_simulation.commands._summary import training_summary


def register(app: typer.Typer) -> None:
    @app.command()
    def demo(out: OutFolderOption = Path("mmsub-demo"), overwrite: OverwriteOption = False) -> None:
        """Run a whole study on synthetic hospitals, and leave their files as examples."""
        from mmsub_simulation.demo import demo

        typer.echo("The data is synthetic: it shows that the code works, not how accurate it is.")
        typer.echo(training_summary(demo(out, overwrite=overwrite).record, out))
        typer.echo(f"Example study file, data file and tables: {out / 'data'}")
