"""`mmsub client`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import DeviceOption

if TYPE_CHECKING:
    from mmsub_client.hospital import Hospital


Folder = Annotated[Path, typer.Option("--folder", help="This hospital's own folder.")]
FOLDER = Path("hospital")

client = typer.Typer(no_args_is_help=True, help="Take part in a study as a hospital.")


def register(app: typer.Typer) -> None:
    app.add_typer(client, name="client")


@client.command()
def init(
    invitation: Annotated[Path, typer.Argument(help="The coordinator's invitation file.")],
    name: Annotated[str | None, typer.Option(help="What the others will call this site.")] = None,
    data: Annotated[Path | None, typer.Option(help="This hospital's data file.")] = None,
    policy: Annotated[Path | None, typer.Option(help="A policy file to start from.")] = None,
    folder: Folder = FOLDER,
) -> None:
    """Make this hospital's keys, its policy file, and the card for the coordinator.

    The first time, it needs --name and --data.
    """
    from mmsub_client.hospital import Hospital

    hospital = Hospital.init(folder, invitation, name=name, data=data, policy=policy)
    typer.echo(f"Read {hospital.policy_file}. If you change it, run `mmsub client card`.")
    _announce_card(hospital)


@client.command()
def card(folder: Folder = FOLDER) -> None:
    """Write the card again, after a change to the policy or the data."""
    hospital = _hospital(folder)
    hospital.card()
    _announce_card(hospital)


@client.command()
def approve(
    agreement: Annotated[Path, typer.Argument(help="The coordinator's agreement file.")],
    fingerprint: Annotated[
        str | None, typer.Option(help="Approve without asking, if the agreement has this one.")
    ] = None,
    folder: Folder = FOLDER,
) -> None:
    """See in plain words what a study will release, and approve it."""
    hospital = _hospital(folder)
    review = hospital.review(agreement)
    typer.echo(review.description)
    if fingerprint is None and not review.objections:
        if not sys.stdin.isatty():
            raise MmsubError("Nothing is approved. To approve, add --fingerprint.")
        typer.confirm("Do the other sites see this fingerprint, and do you approve?", abort=True)
        fingerprint = review.agreement.fingerprint
    hospital.approve(review, fingerprint or "")
    typer.echo("Approved. Start the node with `mmsub client run`.")


@client.command()
def run(folder: Folder = FOLDER, device: DeviceOption = None) -> None:
    """Answer the coordinator until the study is over. After a crash, the same command resumes."""
    results = _hospital(folder).run()
    typer.echo(f"Model: {results / 'model'}")
    if (results / "report.html").exists():
        typer.echo(f"Report: {results / 'report.html'}")


@client.command()
def status(folder: Folder = FOLDER) -> None:
    """Print the stage, the round and who is awaited."""
    typer.echo(_hospital(folder).status())


@client.command()
def doctor(folder: Folder = FOLDER, device: DeviceOption = None) -> None:
    """Check the data, GPU, proxy, reachability, certificate, enrolment and clock."""
    findings = _hospital(folder).doctor()
    typer.echo("\n".join(map(str, findings)))
    if any(finding.outcome != "ok" for finding in findings):
        raise typer.Exit(1)


@client.command()
def audit(folder: Folder = FOLDER) -> None:
    """Verify the audit log, and print all that has left this site."""
    typer.echo(_hospital(folder).audit())


@client.command()
def recover(
    officer: Annotated[str, typer.Option(help="Who decides this, for the audit log.")],
    reason: Annotated[str, typer.Option(help="What happened, for the audit log.")],
    spent: Annotated[
        float | None,
        typer.Option(help="The epsilon of all studies, if the ledger shows too little."),
    ] = None,
    folder: Folder = FOLDER,
) -> None:
    """Go on after the ledger or the audit log was lost, damaged or restored from a backup."""
    epsilon = _hospital(folder).recover(officer=officer, reason=reason, spent=spent)
    typer.echo(f"Recovered, and recorded in the audit log. Epsilon {epsilon:.3f} counts as spent.")


def _hospital(folder: Path) -> Hospital:
    from mmsub_client.hospital import Hospital

    return Hospital(folder)


def _announce_card(hospital: Hospital) -> None:
    from mmsub.deployment.description import key_digest
    from mmsub.deployment.documents import Card

    site = Card.load(hospital.card_file).site
    typer.echo(f"This site holds {', '.join(site.modalities)}; keys {key_digest(site)}.")
    typer.echo(f"Send {hospital.card_file} to the coordinator. It holds nothing secret.")
