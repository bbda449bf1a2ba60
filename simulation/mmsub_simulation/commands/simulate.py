"""`mmsub simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub.cli.options import (
    DataOption,
    DeviceOption,
    OutFolderOption,
    OverwriteOption,
    PriorOption,
    SetOption,
    StudyArgument,
    parse_overrides,
)
from mmsub_simulation.commands._summary import AloneOption, training_summary


def register(app: typer.Typer) -> None:
    @app.command()
    def simulate(
        study: StudyArgument,
        data: DataOption,
        out: OutFolderOption,
        start_from: Annotated[
            Path | None,
            typer.Option(
                "--from", help="An earlier run, whose unchanged modality models are kept."
            ),
        ] = None,
        prior: PriorOption = None,
        alone: AloneOption = False,
        assignments: SetOption = None,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Train a study across the sites in a data file, on this machine."""
        from mmsub_simulation import simulation

        overrides = parse_overrides(assignments)
        record = simulation.simulate(
            study,
            data,
            out,
            overrides=overrides,
            start_from=start_from,
            prior=prior,
            alone=alone,
            overwrite=overwrite,
        ).record
        typer.echo(training_summary(record, out))
