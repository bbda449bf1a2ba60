"""`mmsub slides`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import (
    DataOption,
    DeviceOption,
    SetOption,
    StudyOrModelArgument,
    parse_overrides,
    study_in,
)

_FAILURES_SHOWN = 20


def register(app: typer.Typer) -> None:
    app.command()(slides)


def slides(
    study: StudyOrModelArgument,
    data: DataOption,
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="How many local processes to use.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers.")
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = None,
) -> None:
    """Turn slide files into cached patch features and graphs."""
    from mmsub.slides.prepare import prepare_slides
    from mmsub.slides.thumbnails import PAGE

    overrides = parse_overrides(assignments)
    table = prepare_slides(
        study_in(study), data, workers=workers, scheduler=scheduler, overrides=overrides
    )
    for modality, rows in table.groupby("modality", sort=False):
        counts = (f"{count} {status}" for status, count in rows.status.value_counts().items())
        typer.echo(f"{modality}: {', '.join(counts)}")
        failed = rows[rows.status == "failed"]
        for row in failed.head(_FAILURES_SHOWN).itertuples():
            typer.echo(f"  {row.slide}: {row.detail}")
        report = Path(rows.report.iloc[0])
        typer.echo(f"  Every file's result is in {report}")
        typer.echo(f"  Look through the thumbnails in {report.with_name(PAGE)}")
    usable = table.status.isin(("prepared", "cached")).groupby(table.modality).any()
    if not usable.all():
        raise MmsubError(f"No slide is usable for {usable.idxmin()}. See the reasons above.")
