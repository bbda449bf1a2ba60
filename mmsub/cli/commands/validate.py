"""`mmsub validate`."""

from typing import Annotated, Any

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
    def validate(
        model: ModelArgument,
        data: DataOption,
        out: OutFolderOption,
        recalibrate: Annotated[
            bool, typer.Option("--recalibrate", help="Also write a model fitted to this cohort.")
        ] = False,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Score a finished model on other labelled patients. Nothing leaves this machine."""
        from mmsub.jobs.validate import local
        from mmsub.report.summary import never_called_warning

        found = local.validate(model, data, out, recalibrate=recalibrate, overwrite=overwrite)
        metrics = found.metrics
        scored, in_files = len(found.predictions), metrics["cohort"]["in_files"]
        rest = f" {out / 'left_out.csv'} has the others." if scored < in_files else ""
        typer.echo(f"Scored {scored} of {in_files} patients.{rest}")
        typer.echo(_figures("The model as given", metrics))
        if warning := never_called_warning(metrics["fusion"]):
            typer.echo(warning)
        if recalibrate:
            typer.echo(_figures("Recalibrated, cross-validated", metrics["recalibrated"]))
            typer.echo(f"Model: {out / 'model'}")
        typer.echo(f"Report: {out / 'report.html'}")


def _figures(name: str, metrics: dict[str, Any]) -> str:
    from mmsub.report.numbers import decimal, percent, with_interval

    fused = metrics["fusion"]
    return (
        f"{name}: accuracy {with_interval(fused, 'accuracy', percent)}, macro-AUC "
        f"{decimal(fused['macro_auc'])}, calibration error {decimal(fused['calibration_error'])}. "
        f"Prediction sets cover {percent(metrics['sets']['coverage'])}."
    )
