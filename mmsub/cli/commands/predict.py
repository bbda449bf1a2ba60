"""`mmsub predict`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import DataOption, DeviceOption, ModelArgument, OverwriteOption

_OTHER_FORMATS = (".xlsx", ".xls", ".parquet", ".tsv", ".json")


def register(app: typer.Typer) -> None:
    @app.command()
    def predict(
        model: ModelArgument,
        data: DataOption,
        out: Annotated[Path, typer.Option(help="The CSV file to write.")],
        pages: Annotated[
            Path | None, typer.Option(help="Also write a printable page for each patient here.")
        ] = None,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Predict subtypes from whichever modalities the data file names."""
        from mmsub._util.files import check_outputs, write_csv
        from mmsub.trained import prediction

        if out.is_dir() or out.suffix.lower() in _OTHER_FORMATS:
            example = out / "predictions.csv" if out.is_dir() else out.with_suffix(".csv")
            raise MmsubError(f"predict writes one CSV file. Give --out a name such as {example}.")
        check_outputs([out], overwrite=overwrite)
        if pages:
            from mmsub.explanation.patients import patient_pages

            if pages.resolve() in out.resolve().parents:
                raise MmsubError("--pages needs a folder of its own. Put --out outside it.")
            table = patient_pages(model, data, pages, overwrite=overwrite)
            typer.echo(f"A page for each patient: {pages / 'index.html'}")
        else:
            table = prediction.predict(model, data)
        write_csv(out, table)
        predicted = (table.predicted != "").sum()
        typer.echo(f"Predicted {predicted} of {len(table)} patients: {out}")
        if predicted < len(table):
            typer.echo("The column 'reason' says why the others have no prediction.")
        typer.echo(
            f"Uncertain: {table.uncertain.sum()}. "
            f"With input far from the training data: {(table.unusual != '').sum()}."
        )
