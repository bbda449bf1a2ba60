"""`mmsub evaluate`."""

from typing import Annotated, Literal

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
from mmsub_simulation.commands._summary import AloneOption, reports_summary


def register(app: typer.Typer) -> None:
    @app.command()
    def evaluate(
        study: StudyArgument,
        data: DataOption,
        out: OutFolderOption,
        folds: Annotated[int, typer.Option(min=2, help="The number of outer folds.")] = 10,
        by: Annotated[
            Literal["patient", "site"], typer.Option(help="What to hold out.")
        ] = "patient",
        seed: Annotated[int | None, typer.Option(help="Replaces the study's seed.")] = None,
        prior: PriorOption = None,
        alone: AloneOption = False,
        assignments: SetOption = None,
        overwrite: OverwriteOption = False,
        device: DeviceOption = None,
    ) -> None:
        """Cross-validate a study, repeating the federated training in each fold."""
        from mmsub_simulation import evaluation

        overrides = parse_overrides(assignments)
        metrics = evaluation.evaluate(
            study,
            data,
            out,
            folds=folds,
            by=by,
            seed=seed,
            overrides=overrides,
            prior=prior,
            alone=alone,
            overwrite=overwrite,
        ).metrics
        for name, scores in [*metrics["modalities"].items(), ("fusion", metrics["fusion"])]:
            typer.echo(
                f"{name:<12}{scores['patients']:>6} patients   accuracy {scores['accuracy']:.1%}   "
                f"macro-AUC {scores['macro_auc'] or float('nan'):.3f}"
            )
        sets = metrics["sets"]
        typer.echo(
            f"Prediction sets cover {sets['coverage']:.1%}, with {sets['mean_size']:.2f} classes "
            "on average."
        )
        if metrics["privacy"]["epsilon"] is not None:
            typer.echo("Each fold was one private training, with a throwaway ledger.")
        typer.echo(reports_summary(out))
