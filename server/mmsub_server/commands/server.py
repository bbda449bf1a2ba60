"""`mmsub server`."""

from pathlib import Path
from typing import Annotated

import typer

from mmsub.cli.options import OverwriteOption, PriorOption, SetOption, parse_overrides

Folder = Annotated[Path, typer.Option("--folder", help="The coordinator's own folder.")]
FOLDER = Path("coordinator")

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
    again: Annotated[bool, typer.Option("--again", help="Train the same study again.")] = False,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="An earlier run, whose unchanged modality models are kept."),
    ] = None,
    prior: PriorOption = None,
) -> None:
    """Write the agreement that each hospital approves: the study and the list of sites."""
    from mmsub_server.coordinator import Coordinator

    coordinator = Coordinator(folder)
    agreement = coordinator.propose(
        study,
        overrides=parse_overrides(assignments),
        again=again,
        start_from=start_from,
        prior=prior,
    )
    typer.echo(f"Send {coordinator.agreement_file} to {', '.join(agreement.sites)}.")
    epsilon = agreement.study.privacy.epsilon
    privacy = "no differential privacy" if epsilon is None else f"epsilon {epsilon:g}"
    typer.echo(f"Study: {agreement.study.name}, with {privacy}")
    if agreement.prior:
        typer.echo(f"It starts from the prior with the digest {agreement.prior[:24]}.")
    for line in coordinator.outlook(agreement):
        typer.echo(line)
    typer.echo(f"Fingerprint: {agreement.fingerprint}")


@server.command()
def run(
    folder: Folder = FOLDER,
    out: Annotated[Path | None, typer.Option(help="By default, inside FOLDER/results.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="SITE", help="Go on without it. Can be repeated.")
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="The earlier run that `propose --from` named."),
    ] = None,
    deliver: Annotated[
        list[str] | None,
        typer.Option(metavar="SITE", help="Send it the finished model again. Can be repeated."),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT. By default, the address's port on any host.")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Start the SuperLink and train. After a crash, the same command resumes."""
    from mmsub_server.coordinator import Coordinator

    results = Coordinator(folder).run(
        out,
        without=without or (),
        start_from=start_from,
        deliver=deliver or (),
        listen=listen,
        overwrite=overwrite,
    )
    typer.echo(f"Model: {results / 'model'}\nReport: {results / 'report.html'}")


@server.command()
def status(folder: Folder = FOLDER) -> None:
    """Print the stage, the round and who is awaited."""
    from mmsub_server.coordinator import Coordinator

    typer.echo(Coordinator(folder).status())
