"""`mmsub check`."""

import typer

from mmsub.cli.options import DataOption, SetOption, StudyOrModelArgument, parse_overrides


def register(app: typer.Typer) -> None:
    @app.command()
    def check(study: StudyOrModelArgument, data: DataOption, assignments: SetOption = None) -> None:
        """List every problem in your files, and count the usable patients. Sends nothing."""
        from mmsub.trained.checking import check

        report = check(study, data, overrides=parse_overrides(assignments))
        typer.echo(str(report))
        raise typer.Exit(0 if report.ok else 1)
