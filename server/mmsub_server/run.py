"""One job at the coordinator, from the roll call to letting the sites go.

A restart asks again from the first round. The questions come out the same, and each site replays
the answers that it stored. Only the totals that a lost site had a part in come from the journal.
"""

import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from mmsub._util.errors import MmsubError
from mmsub._util.files import Changes, check_outputs, sync
from mmsub._util.progress import log, progress
from mmsub.deployment.documents import ID_LENGTH, results_folder
from mmsub.deployment.farewell import Farewell
from mmsub.deployment.protocol import FAREWELL
from mmsub.deployment.status import AWAY, StatusWriter, now
from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.federation.refusal import Code
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub_server.departures import Departure, Journal, Unsafe
from mmsub_server.federation import Exchange, Federation, content_of, frames_for
from mmsub_server.folder import CoordinatorFolder, check_names
from mmsub_server.superlink.grid import LinkGrid
from mmsub_server.work import OUTPUTS, check_roster, work_for

_FIRST_REMINDER_SECONDS = 5
_LONGEST_SILENCE_SECONDS = 600
_FAREWELL_SECONDS = 30
_SLOWEST_BYTES_PER_SECOND = 100_000


class Stalled(MmsubError):
    """The job cannot go on without `sites`, and can with them."""

    def __init__(self, text: str, sites: Collection[str]) -> None:
        super().__init__(text)
        self.sites = set(sites)


class _Lost(Exception):
    def __init__(self, sites: Collection[str]) -> None:
        self.sites = sites


class Run:
    """`prepare` it, and then `finish` it on a grid.

    Args:
        deadline: The seconds for which a site may be silent. With None, it is waited for.
    """

    def __init__(
        self,
        coordinator: CoordinatorFolder,
        agreement: Agreement,
        board: StatusWriter,
        *,
        deadline: float | None = None,
    ) -> None:
        self.agreement = agreement
        self.reached = coordinator.milestones(agreement.fingerprint)
        self._coordinator, self._board, self._deadline = coordinator, board, deadline
        self._journal = Journal(coordinator.folder / "totals" / agreement.fingerprint[:ID_LENGTH])
        self._changes = Changes(coordinator.register_file, coordinator.jobs_folder)
        self._link: LinkGrid | None = None
        # Left out for now, and left out on the coordinator's word.
        self._absent: set[str] = set()
        self._unwanted: set[str] = set()
        self._round: tuple[str, int | None] | None = None
        self._asked_at = self._patience = self._remind_at = 0.0

    @property
    def out(self) -> Path:
        assert self.reached.out
        return self.reached.out

    @property
    def cards(self) -> dict[str, SiteCard]:
        """Of the sites that the job still needs."""
        reached = self.reached
        if reached.written:
            due = set(reached.sites) - set(reached.released)
            return {n: card for n, card in self._coordinator.register.sites.items() if n in due}
        return Roster(self.agreement, reached.taking_part(self.agreement, self._absent)).cards

    def prepare(
        self,
        out: Path | None = None,
        *,
        without: Collection[str] = (),
        start_from: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        """All that can be checked before a site is asked."""
        coordinator, agreement = self._coordinator, self.agreement
        if self.reached.written:
            self._model()
            return
        self._out = out or results_folder(coordinator.folder, agreement).absolute()
        self._outputs = [self._out / name for name in OUTPUTS[agreement.job]]
        check_outputs(self._outputs, overwrite=overwrite or self._out == self.reached.out)
        start_from = start_from or coordinator.entry(agreement).start_from
        self._work = work_for(coordinator, agreement, start_from)
        check_names("--without", without, agreement.sites)
        self._unwanted.update(without)
        if unwanted := self._take_orders():
            self._leave(unwanted)
        check_roster(agreement, Roster(agreement, self.cards))

    def finish(self, grid: Grid) -> None:
        """Do the job unless it is done, and let its sites go."""
        self._link = grid if isinstance(grid, LinkGrid) else None
        if self.reached.written:
            return self.release(grid, self._nodes(self.cards))
        self.reached.record(note="")
        nodes = None
        while nodes is None:
            try:
                nodes = self._attempt(grid)
            except _Lost as lost:
                self._leave(lost.sites)
            except Unsafe as unsafe:
                *earlier, last = self.reached.departures
                self.reached.record(departures=tuple(earlier))
                self._start_over(last.sites, str(unsafe))
        self.release(grid, nodes)

    def _nodes(self, sites: Collection[str]) -> dict[str, int]:
        return {name: self._link.nodes[name] for name in sites} if self._link else {}

    def _attempt(self, grid: Grid) -> dict[str, int]:
        """Write the results. Returns the node of each site that stayed to the end."""
        reached, private = self.reached, self.agreement.study.privacy.epsilon is not None
        self._round = None
        with progress("Running") as advance:
            federation = Federation(
                grid,
                self.agreement,
                sites=reached.sites or self.cards,
                nodes=self._nodes(self.cards),
                departures=reached.departures,
                journal=self._journal if private else None,
                on_round=partial(advance, 1),
                on_wait=self._watch,
            )
            federation.call_roll()
            log.info("Every site is here. Running the %s job.", self.agreement.job)
            reached.record(sites=tuple(federation.roster.cards))
            write = self._work(federation)
        reached.record(out=self._out)
        note = write(self.out)
        sync(*self._outputs, self.out)
        reached.record(written=True, finished=now(), rounds=federation.rounds, note=note)
        self._journal.clear()
        return {site: federation.nodes[site] for site in federation.roster.cards}

    def _leave(self, sites: Collection[str]) -> None:
        """The sites check all of this too, but can answer only with a code."""
        agreement, reached, names = self.agreement, self.reached, ", ".join(sorted(sites))
        before = check_roster(agreement, Roster(agreement, self.cards))
        try:
            after = check_roster(agreement, Roster(agreement, self.cards.keys() - set(sites)))
        except MmsubError as error:
            raise Stalled(f"The job cannot go on without {names}. {error}", sites) from None
        if not reached.sites:
            log.warning("Starting without %s.", names)
            self._absent.update(sites)
        elif agreement.study.privacy.epsilon is None:
            self._start_over(sites, "With no noise, totals with and without it show its own sums.")
        elif after != before:
            self._start_over(sites, "No other site holds all of its modalities.")
        else:
            departure = Departure(round=self._journal.rounds, sites=tuple(sorted(sites)))
            log.warning("Going on without %s, from round %d.", names, departure.round)
            reached.record(departures=(*reached.departures, departure))

    def _start_over(self, sites: Collection[str], why: str) -> None:
        """It needs the sites' consent, and the coordinator's word if it costs privacy."""
        names, epsilon = ", ".join(sorted(sites)), self.agreement.study.privacy.epsilon
        cost = "" if epsilon is None else f", which costs the others epsilon {epsilon:g} again"
        if not all(self.agreement.sites[name].may_be_left_behind for name in sites):
            raise Stalled(
                f"{names} may have contributed, and has not consented to being left behind. {why} "
                f"Wait for it, or remove it and propose again{cost}.",
                sites,
            )
        if cost and not self._unwanted.issuperset(sites):
            raise Stalled(
                f"The job cannot go on without {names}. {why} Wait for it, or start over with "
                f"--without{cost}.",
                sites,
            )
        log.warning("Starting over without %s.", names)
        self._journal.clear()
        self.reached.record(sites=tuple(n for n in self.cards if n not in sites), departures=())

    def _watch(self, stage: str, number: int | None, awaited: Collection[str]) -> None:
        self._post(stage, number, awaited)
        if self._changes() and (unwanted := self._take_orders()):
            raise _Lost(unwanted)
        if not self._link:
            return
        for name in awaited:
            if code := self._link.mismatch(name):
                raise Stalled(f"{name} cannot take part. {code.text}", [name])
        if (deadline := self._deadline) is None:
            return
        # A node that waits for work is heard from only now and then.
        is_overdue, links = time.monotonic() - self._asked_at > deadline, self._link.links
        due = [name for name in awaited if is_overdue or links[name] == AWAY]
        if silent := [name for name in due if self._link.silence(name) > deadline]:
            raise _Lost(silent)

    def _take_orders(self) -> set[str]:
        """What other commands have changed. Returns the sites that must now be left out."""
        entry, cards = self._coordinator.entry(self.agreement), self.cards
        if entry.withdrawn:
            raise MmsubError("The job is withdrawn. `mmsub server propose` offers another.")
        self._unwanted.update(entry.without)
        enrolled = {card.node_key for card in self._coordinator.register.sites.values()}
        for name, card in cards.items():
            if card.node_key not in enrolled and name not in self._unwanted:
                raise MmsubError(
                    f"{name!r} is revoked or removed. Go on with --without, or run "
                    "`mmsub server propose` for an agreement between the others."
                )
        return self._unwanted & cards.keys()

    def _post(self, stage: str, number: int | None, awaited: Collection[str]) -> None:
        links = self._link.links if self._link else {}
        self._board.post(stage=stage, round=number, awaited=sorted(awaited), links=links)
        if self._round != (stage, number):
            self._round, self._patience = (stage, number), _FIRST_REMINDER_SECONDS
            self._asked_at = time.monotonic()
        elif awaited and time.monotonic() > self._remind_at:
            log.info("Waiting for %s (%s).", ", ".join(sorted(awaited)), stage)
            self._patience = min(2 * self._patience, _LONGEST_SILENCE_SECONDS)
        else:
            return
        self._remind_at = time.monotonic() + self._patience

    def _model(self) -> FusedModel | None:
        if not (self.out / "model" if self.agreement.gives_model else self.out).is_dir():
            raise MmsubError(
                f"The results were written to {self.out}, but are not there now. Move them back."
            )
        return load_model(self.out / "model") if self.agreement.gives_model else None

    def _farewell(self, site: str) -> Farewell:
        """A lost site is told of the run as it stood when it left."""
        reached = self.reached
        sites, rounds = reached.sites, reached.rounds
        for departure in reached.departures:
            if site in departure.sites:
                rounds = departure.round
                break
            sites = tuple(name for name in sites if name not in departure.sites)
        return Farewell(
            agreement=reached.agreement, sites=sites, rounds=rounds, contributors=reached.sites
        )

    def release(self, grid: Grid, nodes: Mapping[str, int]) -> None:
        """Until it hears this, a site keeps its answers, in case they are asked for again."""
        model, site_of = self._model(), {node: site for site, node in nodes.items()}
        exchange, reached = Exchange(grid, f"query.{FAREWELL}"), self.reached
        farewells = {node: self._farewell(site) for node, site in site_of.items()}
        if model:
            farewells = {node: farewell.naming(model) for node, farewell in farewells.items()}
        exchange.send({node: content_of(one.frames()) for node, one in farewells.items()})
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while exchange.awaited and time.monotonic() < deadline:
            for node, reply in exchange.poll(lambda: self._post(FAREWELL, None, site_of.values())):
                if not reply.has_error():
                    reached.record(released=tuple(sorted({*reached.released, site_of.pop(node)})))
                elif reply.error.code == Code.MISSING_BUNDLE and node in farewells:
                    log.info("Sending the model to %s again.", site_of[node])
                    frames = frames_for(grid, farewells.pop(node).frames(model))
                    exchange.send({node: content_of(frames)})
                    size = sum(map(len, frames))
                    deadline += _FAREWELL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        if site_of:
            log.warning(
                "The result is written, but these sites have not confirmed that they have it: %s. "
                "`serve` sends it when they are back, and so does `run`, if it is run again.",
                ", ".join(site_of.values()),
            )
