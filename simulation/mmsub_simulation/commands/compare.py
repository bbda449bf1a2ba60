"""`mmsub compare`."""

from typing import Annotated, Literal

import typer

from mmsub.cli.options import (
    DataOption,
    DeviceOption,
    OutFolderOption,
    OverwriteOption,
    SetOption,
    StudyArgument,
    parse_overrides,
)

FusionOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fusion",
        metavar="NAME[=SETTINGS]",
        help="WE, SE, MP, ML, IF, T, WL or WLB; by default all. Can be repeated. Differences are "
        "taken from the last.",
    ),
]
CombinationOption = Annotated[
    list[str] | None,
    typer.Option("--combination", help="Such as cnv+image; by default all. Can be repeated."),
]
SeedOption = Annotated[
    list[int] | None,
    typer.Option("--seed", help="Replaces the study's seed. Repeat it for means over seeds."),
]
OnlyFoldOption = Annotated[
    list[int] | None,
    typer.Option("--only-fold", help="Run only this fold, from 0, for now. Can be repeated."),
]


def register(app: typer.Typer) -> None:
    @app.command()
    def compare(
        study: StudyArgument,
        data: DataOption,
        out: OutFolderOption,
        fusions: FusionOption = None,
        combinations: CombinationOption = None,
        folds: Annotated[int, typer.Option(min=2, help="The number of outer folds.")] = 10,
        by: Annotated[
            Literal["patient", "site"], typer.Option(help="What to hold out.")
        ] = "patient",
        seeds: SeedOption = None,
        only_folds: OnlyFoldOption = None,
        pooled: Annotated[bool, typer.Option("--pooled", help="Train at one site.")] = False,
        assignments: SetOption = None,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Compare fusions over combinations of modalities. Run it again to resume."""
        from mmsub.settings import parse_yaml
        from mmsub_simulation import comparison

        named = (text.partition("=") for text in fusions or [])
        result = comparison.compare(
            study,
            data,
            out,
            fusions={name: parse_yaml(text, origin=f"--fusion {name}") for name, _, text in named},
            combinations=combinations,
            folds=folds,
            by=by,
            seeds=seeds,
            only_folds=only_folds,
            pooled=pooled,
            overrides=parse_overrides(assignments),
            overwrite=overwrite,
        )
        typer.echo(result.tables)
        if only_folds:
            typer.echo("These figures cover only some folds. Run without --only-fold to finish.")
        else:
            typer.echo(f"Tables: {out / 'comparison.md'}")
