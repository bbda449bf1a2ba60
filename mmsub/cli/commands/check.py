"""`mmsub check`."""

import typer

from mmsub.cli.options import DataOption, SetOption, StudyOrModelArgument, parse_overrides, study_in


def register(app: typer.Typer) -> None:
    @app.command()
    def check(study: StudyOrModelArgument, data: DataOption, assignments: SetOption = None) -> None:
        """List every problem in your files, and count the usable patients. Sends nothing."""
        from mmsub.data.checking import check

        report = check(study_in(study), data, overrides=parse_overrides(assignments))
        typer.echo(str(report))
        raise typer.Exit(0 if report.ok else 1)
