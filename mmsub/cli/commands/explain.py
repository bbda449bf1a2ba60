"""`mmsub explain`."""

from typing import Annotated

import typer

from mmsub.cli.options import (
    DataOption,
    DeviceOption,
    ModelArgument,
    OutFolderOption,
    OverwriteOption,
)


def register(app: typer.Typer) -> None:
    @app.command()
    def explain(
        model: ModelArgument,
        data: DataOption,
        out: OutFolderOption,
        patients: Annotated[
            list[str] | None,
            typer.Option("--patient", metavar="ID", help="Only this patient. Can be repeated."),
        ] = None,
        top: Annotated[
            int, typer.Option(min=1, help="Features to list for each patient and modality.")
        ] = 100,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Explain the calls for a patient or a cohort. Nothing leaves this machine."""
        from mmsub import explanation

        table = explanation.explain(
            model, data, out, patients=patients or None, top=top, overwrite=overwrite
        ).predictions
        typer.echo(
            f"Explained {(table.predicted != '').sum()} of {len(table)} patients: "
            f"{out / 'explanation.html'}"
        )
