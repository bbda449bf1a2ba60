"""`mmsub init`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import OutFolderOption, OverwriteOption


def register(app: typer.Typer) -> None:
    @app.command()
    def init(
        tables: Annotated[
            list[Path],
            typer.Argument(metavar="TABLE...", help="Tables of labels and clinical records."),
        ],
        label: Annotated[str, typer.Option(help="The column that holds the classes.")],
        out: OutFolderOption = Path(),
        cnv: Annotated[Path | None, typer.Option(help="A copy-number table.")] = None,
        slide_features: Annotated[
            Path | None, typer.Option(help="A folder with one .h5 of features for each slide.")
        ] = None,
        numbers: Annotated[
            list[str] | None,
            typer.Option(metavar="NAME=FILE", help="Any other table of numbers. Can be repeated."),
        ] = None,
        site_column: Annotated[str | None, typer.Option(help="The column of hospitals.")] = None,
        id_column: Annotated[str | None, typer.Option(help="The column of patients' IDs.")] = None,
        sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook.")] = None,
        decimal: Annotated[str | None, typer.Option(help="The decimal mark: . or ,")] = None,
        rows: Annotated[
            list[str] | None,
            typer.Option(metavar="COLUMN=VALUE", help="Use only such rows. Can be repeated."),
        ] = None,
        overwrite: OverwriteOption = False,
    ) -> None:
        """Draft a study file and a data file from your tables."""
        from mmsub.drafting.draft import init

        named = [text.partition("=") for text in numbers or []]
        if not all(path for _, _, path in named):
            raise MmsubError("Write --numbers as NAME=FILE, such as methylation=beta.csv.")
        picked: dict[str, list[str]] = {}
        for heading, _, value in (text.partition("=") for text in rows or []):
            if not value:
                raise MmsubError("Write --rows as COLUMN=VALUE, such as visit=baseline.")
            picked.setdefault(heading, []).append(value)
        draft = init(
            tables,
            label=label,
            out=out,
            cnv=cnv,
            slide_features=slide_features,
            numbers={name: path for name, _, path in named},
            site_column=site_column,
            id_column=id_column,
            sheet=sheet,
            decimal=decimal,
            rows=picked,
            overwrite=overwrite,
        )
        typer.echo(str(draft))
