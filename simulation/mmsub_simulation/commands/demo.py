"""`mmsub demo`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import OutFolderOption, OverwriteOption
from mmsub_simulation.commands._summary import AloneOption, training_summary


def register(app: typer.Typer) -> None:
    @app.command()
    def demo(
        out: OutFolderOption = Path("mmsub-demo"),
        slides: Annotated[
            bool | None,
            typer.Option(help="Start from slide files. By default, if the slides extra is there."),
        ] = None,
        alone: AloneOption = False,
        overwrite: OverwriteOption = False,
    ) -> None:
        """Run a whole study on synthetic hospitals, and leave their files as examples."""
        from mmsub_simulation import demonstration

        typer.echo("The data is synthetic: it shows that the code works, not how accurate it is.")
        slides = _can_read_slides() if slides is None else slides
        record = demonstration.demo(out, slides=slides, alone=alone, overwrite=overwrite).record
        typer.echo(training_summary(record, out))
        typer.echo(f"Example study file, data file and tables: {out / 'data'}")


def _can_read_slides() -> bool:
    from mmsub.slides.settings import require_slides_extra

    try:
        require_slides_extra()
    except MmsubError:
        typer.echo(
            "The slides extra is not installed, so this demo has ready features and no graph."
        )
        return False
    return True
