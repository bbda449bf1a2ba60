"""`mmsub server`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub.cli.options import (
    JsonOption,
    OverwriteOption,
    PageOption,
    PriorOption,
    SetOption,
    parse_overrides,
)
from mmsub.deployment.protocol import DEADLINE_SECONDS

Folder = Annotated[Path, typer.Option("--folder", help="The coordinator's own folder.")]
FOLDER = Path("coordinator")
Id = Annotated[str, typer.Argument(metavar="ID", help="The start of its fingerprint.")]
Without = Annotated[
    list[str] | None, typer.Option(metavar="SITE", help="Go on without it. Can be repeated.")
]
Listen = Annotated[
    str | None, typer.Option(help="HOST:PORT. By default, the address's port on any host.")
]
_SILENT = "Go on without a site that has been silent for so long, where that is safe."

server = typer.Typer(no_args_is_help=True, help="Coordinate a study across real hospitals.")


def register(app: typer.Typer) -> None:
    app.add_typer(server, name="server")


@server.command()
def init(
    address: Annotated[str, typer.Option(help="The HOST:PORT that hospitals will dial.")],
    study: Annotated[
        Path | None,
        typer.Argument(help="A study file or a shipped study's name. --overwrite keeps the last."),
    ] = None,
    folder: Folder = FOLDER,
    assignments: SetOption = None,
    certificate: Annotated[Path | None, typer.Option(help="Your own, with its chain.")] = None,
    key: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
    authority: Annotated[Path | None, typer.Option(help="Its signer, if not a public one.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Make a certificate, and the invitation for the hospitals."""
    from mmsub_server.coordinator import Coordinator

    coordinator = Coordinator.init(
        folder,
        study,
        address=address,
        overrides=parse_overrides(assignments),
        certificate=certificate,
        key=key,
        authority=authority,
        overwrite=overwrite,
    )
    if coordinator.invitation.study.privacy.epsilon is None:
        typer.echo("Without differential privacy, each policy needs 'trust_coordinator: true'.")
    typer.echo(f"Send {coordinator.invitation_file} to each hospital, and ask for its card.")


@server.command()
def add(
    cards: Annotated[list[Path], typer.Argument(help="The hospitals' card files.")],
    folder: Folder = FOLDER,
) -> None:
    """Enrol hospitals."""
    from mmsub.deployment.description import key_digest
    from mmsub_server.coordinator import Coordinator

    for name, card in Coordinator(folder).add(*cards).items():
        typer.echo(f"Enrolled {name}: holds {', '.join(card.modalities)}; keys {key_digest(card)}.")
    typer.echo("When all are enrolled, run `mmsub server propose`.")


@server.command()
def remove(name: Annotated[str, typer.Argument(help="The site.")], folder: Folder = FOLDER) -> None:
    """Take a hospital off the list. Its card can be added again, under another name too."""
    from mmsub_server.coordinator import Coordinator

    Coordinator(folder).remove(name)
    typer.echo(f"Removed {name}.")


@server.command()
def revoke(name: Annotated[str, typer.Argument(help="The site.")], folder: Folder = FOLDER) -> None:
    """Remove a hospital, and refuse its key for good."""
    from mmsub_server.coordinator import Coordinator

    Coordinator(folder).revoke(name)
    typer.echo(f"Revoked {name}. The other hospitals keep their keys.")


@server.command()
def propose(
    study: Annotated[Path | None, typer.Argument(help="Another study than the last.")] = None,
    folder: Folder = FOLDER,
    assignments: SetOption = None,
    job: Annotated[str, typer.Option(help="survey, train or validate.")] = "train",
    model: Annotated[Path | None, typer.Option(help="The model to validate.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Run the same job again.")] = False,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="An earlier run, whose unchanged modality models are kept."),
    ] = None,
    prior: PriorOption = None,
) -> None:
    """Offer the hospitals a job. Each approves its agreement: the study and the list of sites."""
    from mmsub_server.coordinator import Coordinator

    coordinator = Coordinator(folder)
    agreement = coordinator.propose(
        study,
        overrides=parse_overrides(assignments),
        again=again,
        start_from=start_from,
        prior=prior,
        job=job,
        model=model,
    )
    sites = ", ".join(agreement.sites)
    if coordinator.milestones(agreement.fingerprint).written:
        typer.echo("This job is finished already. For another like it, add --again.")
    elif coordinator.status().running:
        typer.echo(f"Proposed to {sites}. `mmsub server proposals` shows what they decide.")
    else:
        typer.echo(f"`mmsub server serve` offers it to {sites}.")
        typer.echo(f"For `mmsub server run`, send them {coordinator.agreement_file}.")
    epsilon = agreement.study.privacy.epsilon
    privacy = "no differential privacy" if epsilon is None else f"epsilon {epsilon:g}"
    typer.echo(f"Job: {agreement.job}\nStudy: {agreement.study.name}, with {privacy}")
    if agreement.prior:
        typer.echo(f"It starts from the prior with the digest {agreement.prior[:24]}.")
    for line in coordinator.outlook(agreement):
        typer.echo(line)
    typer.echo(f"Fingerprint: {agreement.fingerprint}")


@server.command()
def run(
    folder: Folder = FOLDER,
    out: Annotated[Path | None, typer.Option(help="By default, inside FOLDER/results.")] = None,
    without: Without = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="Where the run that `propose --from` named is now."),
    ] = None,
    deliver: Annotated[
        list[str] | None,
        typer.Option(metavar="SITE", help="Send it the finished model again. Can be repeated."),
    ] = None,
    listen: Listen = None,
    deadline: Annotated[float | None, typer.Option(min=1, metavar="SECONDS", help=_SILENT)] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Run the last proposal, and exit. After a crash, the same command resumes."""
    from mmsub_server.coordinator import Coordinator

    results = Coordinator(folder).run(
        out,
        without=without or (),
        start_from=start_from,
        deliver=deliver or (),
        listen=listen,
        deadline=deadline,
        overwrite=overwrite,
    )
    for label, name in (("Model", "model"), ("Report", "report.html")):
        if (results / name).exists():
            typer.echo(f"{label}: {results / name}")


@server.command()
def serve(
    folder: Folder = FOLDER,
    listen: Listen = None,
    deadline: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help=_SILENT)
    ] = DEADLINE_SECONDS,
    page: PageOption = None,
) -> None:
    """Stay up: offer each proposal to the hospitals, and run it once they have approved."""
    from mmsub_server.coordinator import Coordinator

    Coordinator(folder).serve(listen=listen, deadline=deadline, page=page)


@server.command()
def proposals(folder: Folder = FOLDER) -> None:
    """List the open proposals, and what each hospital has decided."""
    from mmsub.deployment.overview import listing
    from mmsub_server.coordinator import Coordinator

    typer.echo(listing(Coordinator(folder).overview().proposals, otherwise="No proposal is open."))


@server.command()
def withdraw(proposal: Id, folder: Folder = FOLDER) -> None:
    """Take a proposal back. If it is running it stops, and what it has spent stays spent."""
    from mmsub_server.coordinator import Coordinator

    Coordinator(folder).withdraw(proposal)
    typer.echo("Withdrawn.")


@server.command()
def resume(proposal: Id, folder: Folder = FOLDER, without: Without = None) -> None:
    """Try a stopped job again, or go on without a hospital that declined or is lost."""
    from mmsub_server.coordinator import Coordinator

    Coordinator(folder).resume(proposal, without=without or ())
    typer.echo("`mmsub server serve` takes it up, and `mmsub server proposals` shows how it goes.")


@server.command()
def models(folder: Folder = FOLDER) -> None:
    """List the finished models, with their study, sites, date and epsilon."""
    from mmsub.deployment.overview import listing
    from mmsub_server.coordinator import Coordinator

    typer.echo(listing(Coordinator(folder).overview().models, otherwise="No model is finished."))


@server.command()
def status(folder: Folder = FOLDER, as_json: JsonOption = False) -> None:
    """Print the stage, the round, who is awaited and the open proposals."""
    from mmsub_server.coordinator import Coordinator

    overview = Coordinator(folder).overview()
    typer.echo(overview.model_dump_json(indent=2) if as_json else overview)
