"""`mmsub client`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmsub._util.errors import MmsubError
from mmsub.cli.options import DeviceOption, JsonOption, PageOption

if TYPE_CHECKING:
    from mmsub_client.hospital import Hospital


Folder = Annotated[Path, typer.Option("--folder", help="This hospital's own folder.")]
FOLDER = Path("hospital")
Id = Annotated[str, typer.Argument(metavar="ID", help="The start of its fingerprint.")]
IdOrFile = Annotated[
    str, typer.Argument(metavar="ID|FILE", help="A proposal's ID, or an agreement file.")
]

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
def card(
    proposal: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A proposal with new modalities.")
    ] = None,
    folder: Folder = FOLDER,
) -> None:
    """Write the card again, after a change to the policy or the data."""
    hospital = _hospital(folder)
    hospital.card(proposal)
    _announce_card(hospital)


@client.command()
def serve(folder: Folder = FOLDER, page: PageOption = None, device: DeviceOption = None) -> None:
    """Stay connected: take proposals, and answer the jobs that you approve."""
    _hospital(folder).serve(page=page)


@client.command()
def proposals(folder: Folder = FOLDER) -> None:
    """List the proposals that are open here."""
    from mmsub.deployment.overview import listing

    typer.echo(listing(_hospital(folder).overview().proposals, otherwise="No proposal is open."))


@client.command()
def confirm(
    proposal: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="By default, the last proposal.")
    ] = None,
    fingerprint: Annotated[
        str | None, typer.Option(help="Confirm without asking, if the members have this one.")
    ] = None,
    folder: Folder = FOLDER,
) -> None:
    """Confirm the members' keys, once you have compared them with the other hospitals."""
    from mmsub.deployment.description import describe_members

    hospital = _hospital(folder)
    agreement = hospital.members(proposal)
    typer.echo(describe_members(agreement, hospital.profile.name))
    if fingerprint is None:
        _ask("Has each of these hospitals told you the same fingerprint?", "confirm", "confirmed")
    hospital.confirm(agreement.members_fingerprint if fingerprint is None else fingerprint)
    typer.echo("Confirmed. It holds until the members or their keys change.")


@client.command()
def review(proposal: IdOrFile, folder: Folder = FOLDER, device: DeviceOption = None) -> None:
    """See in plain words what a job would release, and anything that stands against it."""
    from mmsub.deployment.description import printable

    found = _hospital(folder).review(proposal)
    typer.echo(found.description)
    for objection in found.objections:
        typer.echo(f"It cannot be approved: {printable(objection)}")


@client.command()
def approve(
    proposal: IdOrFile,
    fingerprint: Annotated[
        str | None, typer.Option(help="Approve without asking, if the agreement has this one.")
    ] = None,
    folder: Folder = FOLDER,
    device: DeviceOption = None,
) -> None:
    """See in plain words what a job will release, and approve it."""
    hospital = _hospital(folder)
    found = hospital.review(proposal)
    typer.echo(found.description)
    if fingerprint is None and not found.objections:
        compared = "Do the other sites see this fingerprint, and do" if found.by_hand else "Do"
        _ask(f"{compared} you approve?", "approve", "approved")
        fingerprint = found.agreement.fingerprint
    hospital.approve(found, fingerprint or "")
    idle = (
        "" if hospital.status().running else " Start the node with `mmsub client serve` or `run`."
    )
    typer.echo(f"Approved.{idle}")


@client.command()
def decline(proposal: Id, folder: Folder = FOLDER) -> None:
    """Turn a proposal down, or take back an approval."""
    _hospital(folder).decline(proposal)
    typer.echo("Declined. This site answers nothing more of it.")


@client.command()
def run(folder: Folder = FOLDER, device: DeviceOption = None) -> None:
    """Answer the last approved job until it is over. After a crash, the same command resumes."""
    results = _hospital(folder).run()
    for label, name in (("Model", "model"), ("Report", "report.html")):
        if (results / name).exists():
            typer.echo(f"{label}: {results / name}")


@client.command()
def models(folder: Folder = FOLDER) -> None:
    """List the finished models, with their study, sites, date and epsilon."""
    from mmsub.deployment.overview import listing

    typer.echo(listing(_hospital(folder).overview().models, otherwise="No model is finished."))


@client.command()
def fetch(model: Id, folder: Folder = FOLDER) -> None:
    """Ask the coordinator for a lost or damaged model again. That spends no privacy."""
    hospital = _hospital(folder)
    path = hospital.fetch(model)
    if any(fingerprint.startswith(path.parent.name) for fingerprint in hospital.wanted):
        typer.echo(f"Once the node and the coordinator both serve, it arrives in {path}.")
    else:
        typer.echo(f"{path} is whole.")


@client.command()
def status(folder: Folder = FOLDER, as_json: JsonOption = False) -> None:
    """Print the stage, the round, who is awaited, the budget and the open proposals."""
    overview = _hospital(folder).overview()
    typer.echo(overview.model_dump_json(indent=2) if as_json else overview)


@client.command()
def doctor(folder: Folder = FOLDER, device: DeviceOption = None) -> None:
    """Check the data, GPU, proxy, reachability, certificate, enrolment, clock and protocol."""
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


def _ask(question: str, verb: str, done: str) -> None:
    if not sys.stdin.isatty():
        raise MmsubError(f"Nothing is {done}. To {verb}, add --fingerprint.")
    typer.confirm(question, abort=True)


def _hospital(folder: Path) -> Hospital:
    from mmsub_client.hospital import Hospital

    return Hospital(folder)


def _announce_card(hospital: Hospital) -> None:
    from mmsub.deployment.description import key_digest
    from mmsub.deployment.documents import Card

    site = Card.load(hospital.card_file).site
    typer.echo(f"This site holds {', '.join(site.modalities)}; keys {key_digest(site)}.")
    typer.echo(f"Send {hospital.card_file} to the coordinator. It holds nothing secret.")
    if hospital.status().running:
        typer.echo("If the keys and the name are the same as before, the node sends it by itself.")
