"""What a coordinator does: enrol hospitals, propose jobs, and run them."""

import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.documents import (
    Card,
    Invitation,
    check_distinct,
    split_address,
)
from mmsub.deployment.overview import Overview, find
from mmsub.deployment.protocol import DEADLINE_SECONDS
from mmsub.deployment.status import Status, is_running, read_status, running
from mmsub.federation.agreement import TRAIN, Agreement, SiteCard
from mmsub.jobs.base import Plan
from mmsub.privacy.expectation import caveat, for_usual_sizes, what_is_left
from mmsub.settings import parse_settings, unknown_name
from mmsub.study import StudyLike
from mmsub_server.certificates import check_certificate, make_certificate
from mmsub_server.folder import CoordinatorFolder, Entry, Register, check_names
from mmsub_server.overview import overview_of
from mmsub_server.proposing import deployed_study, propose


class Coordinator(CoordinatorFolder):
    """What `mmsub server` does, from Python."""

    @classmethod
    def init(
        cls,
        folder: Path | str,
        study: StudyLike | None = None,
        *,
        address: str,
        overrides: Mapping[str, Any] | None = None,
        certificate: Path | str | None = None,
        key: Path | str | None = None,
        authority: Path | str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Make the folder, and the invitation for hospitals that will dial `address`.

        Args:
            certificate: With `key`, the coordinator's own. Both are read where they lie.
            authority: Who signed that certificate, unless the hospitals' systems trust it already.
            overwrite: Replace the certificate and the invitation. Enrolled sites stay, and with no
                `study` so does the study.
        """
        self, host = cls(folder), split_address(address)[0]
        before = self.register if self.register_file.exists() else None
        if before and not overwrite:
            raise MmsubError(f"{folder} is set up already. Choose another, or add --overwrite.")
        if study is None and not before:
            raise MmsubError("Name a study, as in `mmsub server init tcga_brca --address ...`.")
        if bool(certificate) != bool(key) or (authority and not certificate):
            raise MmsubError("To use your own certificate, give both --certificate and --key.")
        values = {
            "address": address,
            "authority": authority and Path(authority).read_text("ascii", "ignore"),
            "study": deployed_study(self.invitation.study if study is None else study, overrides),
        }
        invitation = parse_settings(Invitation, values, origin="mmsub server init")
        if certificate and key:
            files = Path(certificate).absolute(), Path(key).absolute()
            check_certificate(host, *files, invitation.authority)
        else:
            files = Path("tls", "certificate.pem"), Path("tls", "key.pem")
            signer = make_certificate(host, self.folder / files[0], self.folder / files[1])
            invitation = invitation.model_copy(update={"authority": signer})
        if before and study is not None:
            log.info("The study is now the one given here, without any earlier --set.")
        invitation.save(self.invitation_file)
        kept = before.model_dump(include={"sites", "revoked"}) if before else {}
        Register(certificate=files[0], key=files[1], **kept).save(self.register_file)
        return self

    def add(self, *cards: Path | str) -> dict[str, SiteCard]:
        """Enrol hospitals. A new card with the same name and keys replaces the old one."""
        with self.editing_register() as register:
            return self._add(register, cards)

    def _add(self, register: Register, cards: Iterable[Path | str]) -> dict[str, SiteCard]:
        added = {}
        sites = dict(register.sites)
        for card in map(Card.load, cards):
            if card.site.node_key in register.revoked:
                raise MmsubError(
                    f"The key of {card.name!r} was revoked. For new keys, it deletes only the keys "
                    "folder in its own, and runs `mmsub client init` again."
                )
            if sites.get(card.name, card.site).node_key != card.site.node_key:
                raise MmsubError(
                    f"{card.name!r} is enrolled with another key. Revoke that one first, or have "
                    "this hospital choose another name."
                )
            for name, site in sites.items():
                if site.node_key == card.site.node_key and name != card.name:
                    raise MmsubError(
                        f"{card.name!r} has a key of {name!r}. If that hospital changed its name, "
                        "first take the old one off with `mmsub server remove`. Another hospital "
                        "needs keys of its own, from `mmsub client init` in a new folder."
                    )
            sites[card.name] = added[card.name] = card.site
        check_distinct(sites)
        register.model_copy(update={"sites": dict(sorted(sites.items()))}).save(self.register_file)
        return added

    def remove(self, name: str) -> None:
        """Take a hospital off the list, until its card is added again. A run with it stops."""
        with self.editing_register() as register:
            _without(register, name).save(self.register_file)

    def revoke(self, name: str) -> None:
        """Remove a hospital, and refuse its key for good."""
        with self.editing_register() as register:
            others = _without(register, name)
            revoked = (*register.revoked, register.sites[name].node_key)
            others.model_copy(update={"revoked": revoked}).save(self.register_file)

    def propose(
        self,
        study: StudyLike | None = None,
        *,
        job: str = TRAIN,
        overrides: Mapping[str, Any] | None = None,
        again: bool = False,
        start_from: Path | str | None = None,
        prior: Path | str | None = None,
        model: Path | str | None = None,
    ) -> Agreement:
        """Offer the enrolled sites a job: `survey`, `train`, or `validate` with a `model`.

        If neither the terms nor the sites have changed, the last proposal stays as it is, unless
        `again` asks for another like it. With `start_from`, the sites approve reusing that run's
        models for the modalities that are unchanged. `prior` is a public model to start from. The
        folder keeps a copy of a `prior` and of a `model`.
        """
        inputs = {"start_from": start_from, "prior": prior, "model": model}
        return propose(self, study, job=job, overrides=overrides or {}, again=again, **inputs)

    def withdraw(self, job: str) -> None:
        """Take back the proposal with this ID. If it is running, it stops."""
        self._change(self._open_entry(job), withdrawn=True)

    def resume(self, job: str, *, without: Collection[str] = ()) -> None:
        """Have `serve` try a job again, or go on `without` some sites, and with all the others."""
        entry = self._open_entry(job)
        check_names("--without", without, entry.agreement.sites)
        self._change(entry, without=tuple(without), resumed=time.time())

    def _open_entry(self, start: str) -> Entry:
        entry = find(start, self.entries(), listed_by="mmsub server proposals")
        if entry.withdrawn or self.milestones(entry.agreement.fingerprint).written:
            raise MmsubError("That job is over. `mmsub server propose --again` offers another.")
        return entry

    def _change(self, entry: Entry, **changes: Any) -> None:
        entry.model_copy(update=changes).save(self.entry_file(entry.agreement.fingerprint))

    @staticmethod
    def outlook(agreement: Agreement) -> list[str]:
        """What to expect of a private job, and what it leaves of the budget."""
        privacy, sites = agreement.study.privacy, len(agreement.sites)
        if not (charge := Plan(agreement).charge):
            return []
        left = what_is_left(privacy, sampled=charge.mu is None)
        if agreement.job != TRAIN:
            return [left]
        return [*for_usual_sizes(privacy, sites=sites), caveat(privacy, sites=sites), left]

    def run(self, out: Path | str | None = None, **options: Any) -> Path:
        """Run the last proposal, and return its results' folder. See `launcher.launch`."""
        from mmsub_server.launcher import launch

        return launch(self, out, **options)

    def serve(
        self,
        *,
        listen: str | None = None,
        deadline: float = DEADLINE_SECONDS,
        page: int | None = None,
    ) -> None:
        """Offer each proposal, and run it once its sites have approved, for good.

        Args:
            deadline: The seconds for which a site may be silent, before a job goes on without it.
            page: A port on loopback, for the page and the metrics.
        """
        from mmsub.deployment.page import serving_page
        from mmsub_server.launcher import open_link
        from mmsub_server.service import Service

        sites = self.register.sites
        with (
            running(self.folder) as board,
            serving_page(page, self.overview),
            open_link(self, sites, listen) as link,
        ):
            log.info("Serving %d sites at %s.", len(sites), self.invitation.address)
            Service(self, link, board, deadline).run()

    def status(self) -> Status:
        sites = ", ".join(self.register.sites) or "none"
        if self.agreement_file.exists():
            return read_status(self.folder, self.agreement.fingerprint)
        note = f"Enrolled sites: {sites}."
        return read_status(self.folder, "") if is_running(self.folder) else Status(note=note)

    def overview(self) -> Overview:
        """The status, with every job."""
        return overview_of(self, self.status())


def _without(register: Register, name: str) -> Register:
    if not register.sites:
        raise MmsubError("No site is enrolled. Check --folder.")
    if name not in register.sites:
        raise MmsubError(unknown_name("site", name, list(register.sites)))
    sites = {other: card for other, card in register.sites.items() if other != name}
    return register.model_copy(update={"sites": sites})
