"""`mmsub server run`: one agreement, from the roll call to letting the sites go.

A restart asks again from the first round. The questions come out the same, and each site replays
the answers that it stored, so the coordinator has no state of the training to keep.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

from flwr.serverapp import Grid
from pydantic import ConfigDict, PrivateAttr

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, sync
from mmsub._util.progress import log, progress
from mmsub.deployment.documents import Document, results_folder, split_address
from mmsub.deployment.farewell import Farewell
from mmsub.deployment.protocol import FAREWELL
from mmsub.deployment.status import StatusWriter, running
from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.federation.refusal import Code
from mmsub.jobs.train import Train
from mmsub.jobs.train.checks import held_modalities
from mmsub.jobs.train.prior import load_prior
from mmsub.jobs.train.stages import OUTPUTS, check_reuse, write_results
from mmsub.settings import unknown_name
from mmsub.trained.model_folder import load_model
from mmsub.trained.run_state import load_earlier
from mmsub_server.certificates import check_certificate
from mmsub_server.federation import Exchange, Federation, content_of
from mmsub_server.folder import CoordinatorFolder
from mmsub_server.superlink.grid import LinkGrid

_FIRST_REMINDER_SECONDS = 5
_LONGEST_SILENCE_SECONDS = 600
_FAREWELL_SECONDS = 30
_SLOWEST_BYTES_PER_SECOND = 100_000


class Milestones(Document):
    """How far the training of one agreement has come.

    Attributes:
        sites: Those that answered the roll call, and so may have contributed.
        out: Set before the results are written, so that a restart may replace half-written ones.
        rounds: How many the finished training asked.
        released: The sites that have confirmed that the model is on their disk.
    """

    model_config = ConfigDict(frozen=False)
    what = "the record of a run"
    if_damaged = "If the training is not over, delete it and run again: the sites keep their own."

    agreement: str
    sites: tuple[str, ...] = ()
    out: Path | None = None
    written: bool = False
    rounds: int = 0
    released: tuple[str, ...] = ()
    _path: Path = PrivateAttr()

    @classmethod
    def of(cls, folder: Path, agreement: Agreement) -> Self:
        path = folder / "runs" / f"{agreement.fingerprint}.json"
        self = cls.load(path) if path.exists() else cls(agreement=agreement.fingerprint)
        self._path = path
        return self

    def note(self, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        self.save(self._path)


class Watch:
    """A `Federation`'s `on_wait`. It raises, at once too, if one of `cards` is not enrolled."""

    def __init__(
        self, coordinator: CoordinatorFolder, cards: Mapping[str, SiteCard], board: StatusWriter
    ):
        self._coordinator = coordinator
        self._cards = cards
        self._board = board
        self._register_stamp: tuple[int, int] | None = None
        self._round: tuple[str, int | None] | None = None
        self._patience = self._remind_at = 0.0
        self._check_enrolment()

    def __call__(self, stage: str, number: int | None, awaited: Collection[str]) -> None:
        self._check_enrolment()
        self._board.post(stage=stage, round=number, awaited=sorted(awaited))
        if self._round != (stage, number):
            self._round, self._patience = (stage, number), _FIRST_REMINDER_SECONDS
        elif awaited and time.monotonic() > self._remind_at:
            log.info("Waiting for %s (%s).", ", ".join(sorted(awaited)), stage)
            self._patience = min(2 * self._patience, _LONGEST_SILENCE_SECONDS)
        else:
            return
        self._remind_at = time.monotonic() + self._patience

    def _check_enrolment(self) -> None:
        file = self._coordinator.register_file.stat()
        if self._register_stamp == (file.st_ino, file.st_mtime_ns):
            return
        self._register_stamp = file.st_ino, file.st_mtime_ns
        enrolled = {card.node_key for card in self._coordinator.register.sites.values()}
        for name, card in self._cards.items():
            if card.node_key not in enrolled:
                raise MmsubError(
                    f"{name!r} is revoked or removed. Go on with --without, or run "
                    "`mmsub server propose` for an agreement between the others."
                )


def open_link(
    coordinator: CoordinatorFolder, cards: Mapping[str, SiteCard], listen: str | None = None
) -> AbstractContextManager[LinkGrid]:
    """Start the SuperLink: by default on every interface, at the invitation's port."""
    register, invitation = coordinator.register, coordinator.invitation
    host, port = split_address(invitation.address)
    files = coordinator.folder / register.certificate, coordinator.folder / register.key
    check_certificate(host, *files, invitation.authority)
    return closing(LinkGrid(split_address(listen) if listen else ("", port), cards, *files))


def launch(
    coordinator: CoordinatorFolder,
    out: Path | str | None = None,
    *,
    without: Collection[str] = (),
    start_from: Path | str | None = None,
    deliver: Collection[str] = (),
    overwrite: bool = False,
    listen: str | None = None,
    open_grid: Callable[..., AbstractContextManager[Grid]] = open_link,
) -> Path:
    """Train the agreement on offer, or resume it, and return the folder of the results.

    Args:
        without: Sites of the agreement to go on without.
        start_from: An earlier run, whose models the agreement reuses.
        deliver: Sites to send the model of a finished training to again.
        listen: The `host:port` to listen on, where a router forwards the invitation's address.
        open_grid: Takes `open_link`'s place inside Flower's own runtime.
    """
    agreement, wanted = coordinator.agreement, out and Path(out).absolute()
    with running(coordinator.folder, agreement.fingerprint) as board:
        reached = Milestones.of(coordinator.folder, agreement)
        _recall(deliver, reached)
        if reached.written and reached.out:
            log.info("This training is done. `mmsub server propose --again` offers another.")
            out, due = reached.out, set(reached.sites) - set(reached.released)
            if not (out / "model").is_dir():
                raise MmsubError(
                    f"The results were written to {out}, but are not there now. Move them back."
                )
            load_model(out / "model")
            cards = {name: card for name, card in coordinator.register.sites.items() if name in due}
        else:
            out = wanted or results_folder(coordinator.folder, agreement).absolute()
            outputs = [out / name for name in OUTPUTS]
            check_outputs(outputs, overwrite=overwrite or out == reached.out)
            earlier = load_earlier(Path(start_from), agreement.study) if start_from else None
            check_reuse(agreement, earlier)
            prior = None
            if agreement.prior:
                prior = load_prior(coordinator.prior_folder(agreement.prior), agreement.study)
            cards = _taking_part(agreement, without, reached.sites)
        if cards:
            watch = Watch(coordinator, cards, board)
            with open_grid(coordinator, cards, listen) as grid:
                nodes = grid.nodes if isinstance(grid, LinkGrid) else {}
                if not reached.written:
                    federation = partial(
                        Federation, grid, agreement, sites=cards, nodes=nodes, on_wait=watch
                    )
                    nodes = _train(federation, Train(earlier, prior), out, reached)
                _release(Exchange(grid, f"query.{FAREWELL}"), nodes, watch, out, reached)
        board.post(stage="finished", round=None, awaited=[], note=f"The results are in {out}.")
    if wanted and wanted != out:
        raise MmsubError(f"The results are in {out} already. Copy them from there.")
    return out


def _train(
    make_federation: Callable[..., Federation],
    job: Train,
    out: Path,
    reached: Milestones,
) -> dict[str, int]:
    """Train and write the results. Returns the node of each site that took part."""
    with progress("Training") as advance:
        federation = make_federation(on_round=partial(advance, 1))
        federation.call_roll()
        log.info("Every site is here. Training.")
        reached.note(sites=tuple(federation.roster.cards))
        outcome = job.run(federation)
    reached.note(out=out)
    write_results(outcome, out)
    sync(*(out / name for name in OUTPUTS), out)
    reached.note(written=True, rounds=federation.rounds)
    return {site: federation.nodes[site] for site in reached.sites}


def _taking_part(
    agreement: Agreement, without: Collection[str], contributors: Collection[str]
) -> dict[str, SiteCard]:
    """The sites check all of this too, but can answer only with a code."""
    for name in without:
        if name not in agreement.sites:
            raise MmsubError(f"--without: {unknown_name('site', name, list(agreement.sites))}")
        if name in contributors and not agreement.sites[name].may_be_left_behind:
            raise MmsubError(
                f"{name} may have contributed, and has not consented to being left behind: totals "
                "with and without it would show its own sums. Wait for it."
            )
    roster = Roster(agreement, agreement.sites.keys() - set(without))
    if contributors and (late := sorted(roster.cards.keys() - set(contributors))):
        raise MmsubError(f"This run began without {late[0]!r}. Name it with --without again.")
    held_modalities(agreement.study, roster)
    return roster.cards


def _recall(sites: Collection[str], reached: Milestones) -> None:
    for name in sites:
        if not reached.written:
            raise MmsubError("There is no model to deliver yet. Run without --deliver.")
        if name not in reached.sites:
            raise MmsubError(f"--deliver: {unknown_name('site', name, list(reached.sites))}")
    if sites:
        reached.note(released=tuple(name for name in reached.released if name not in sites))


def _release(
    exchange: Exchange, nodes: Mapping[str, int], watch: Watch, out: Path, reached: Milestones
) -> None:
    """Until it hears this, a site stays up, in case its answers are asked for again."""
    model, site_of = load_model(out / "model"), {node: site for site, node in nodes.items()}
    farewell = Farewell.of(reached.agreement, reached.sites, reached.rounds, model)
    exchange.send(dict.fromkeys(site_of, content_of(farewell.frames())))
    deadline, sent_to = time.monotonic() + _FAREWELL_SECONDS, set()
    while exchange.awaited and time.monotonic() < deadline:
        for node, reply in exchange.poll(lambda: watch(FAREWELL, None, site_of.values())):
            if not reply.has_error():
                reached.note(released=(*reached.released, site_of.pop(node)))
            elif reply.error.code == Code.MISSING_BUNDLE and node not in sent_to:
                log.info("Sending the model to %s again.", site_of[node])
                frames = farewell.frames(model)
                exchange.send({node: content_of(frames)})
                sent_to.add(node)
                deadline += _FAREWELL_SECONDS + sum(map(len, frames)) / _SLOWEST_BYTES_PER_SECOND
    if site_of:
        log.warning(
            "The model is trained, but these sites have not confirmed that they have it: %s. If "
            "their nodes are still waiting, run this command again.",
            ", ".join(site_of.values()),
        )
