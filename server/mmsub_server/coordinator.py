"""What a coordinator does: enrol hospitals, propose an agreement, and run it."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.documents import (
    Card,
    Invitation,
    Proposal,
    check_distinct,
    split_address,
)
from mmsub.deployment.status import Status, is_running, read_status
from mmsub.federation.agreement import TRAIN, Agreement, Roster, SiteCard
from mmsub.privacy.expectation import DEFAULT_EPSILON, caveat, for_usual_sizes, what_is_left
from mmsub.settings import parse_settings, unknown_name
from mmsub.study import Study, StudyLike, load_study
from mmsub_server.certificates import check_certificate, make_certificate
from mmsub_server.folder import CoordinatorFolder, Register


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
            "study": _deployed_study(self.invitation.study if study is None else study, overrides),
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
        register, added = self.register, {}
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
        self._register_without(name).save(self.register_file)

    def revoke(self, name: str) -> None:
        """Remove a hospital, and refuse its key for good."""
        register = self._register_without(name)
        revoked = (*register.revoked, self.register.sites[name].node_key)
        register.model_copy(update={"revoked": revoked}).save(self.register_file)

    def _register_without(self, name: str) -> Register:
        register = self.register
        if not register.sites:
            raise MmsubError("No site is enrolled. Check --folder.")
        if name not in register.sites:
            raise MmsubError(unknown_name("site", name, list(register.sites)))
        sites = {other: card for other, card in register.sites.items() if other != name}
        return register.model_copy(update={"sites": sites})

    def propose(
        self,
        study: StudyLike | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        again: bool = False,
        start_from: Path | str | None = None,
        prior: Path | str | None = None,
    ) -> Agreement:
        """Write the agreement between the enrolled sites, for each of them to approve.

        If neither the study nor the sites have changed it stays as it is, unless `again` asks for
        another training of the last agreement's study. With `start_from`, the sites approve
        reusing that run's models for the modalities that are unchanged. `prior` is a public
        model to start from, of which the folder keeps a copy.
        """
        from mmsub.jobs.train import Train
        from mmsub.jobs.train.checks import held_modalities
        from mmsub.jobs.train.prior import as_prior
        from mmsub.jobs.train.stages import reused_digests
        from mmsub.trained.model_folder import load_model
        from mmsub.trained.run_state import load_earlier

        sites, invitation = self.register.sites, self.invitation
        if not sites:
            raise MmsubError("No site is enrolled. Run `mmsub server add` on their cards.")
        current = None
        # There may be none yet, or only one from another version of mmsub.
        with suppress(MmsubError):
            current = self.agreement
        last = current.study if current and again else invitation.study
        chosen = _deployed_study(last if study is None else study, overrides)
        reused = reused_digests(load_earlier(Path(start_from), chosen) if start_from else None)
        values = {"study": chosen, "sites": sites, "nonce": secrets.token_hex(16), "reused": reused}
        if prior is None and again and current and current.prior:
            prior = self.prior_folder(current.prior)
        if prior is not None:
            public = load_model(prior)
            values["prior"] = digest = as_prior(public, chosen).digest
            public.save(self.prior_folder(digest))
        agreement = parse_settings(Agreement, values, origin="The agreement")
        held = held_modalities(chosen, Roster(agreement))
        if chosen.privacy.epsilon is not None:
            Train().releases(chosen, held)
        terms = agreement.model_dump(exclude={"nonce"})
        if current and not again and current.model_dump(exclude={"nonce"}) == terms:
            return current
        if is_running(self.folder):
            raise MmsubError("The last agreement is still running. Stop `mmsub server run` first.")
        invitation.model_copy(update={"study": chosen}).save(self.invitation_file)
        Proposal(agreement=agreement).save(self.agreement_file)
        return agreement

    @staticmethod
    def outlook(agreement: Agreement) -> list[str]:
        """What to expect of a private job, and what it leaves of the budget."""
        from mmsub.jobs.base import Plan

        privacy, sites = agreement.study.privacy, len(agreement.sites)
        if not (charge := Plan(agreement).charge):
            return []
        left = what_is_left(privacy, sampled=charge.mu is None)
        if agreement.job != TRAIN:
            return [left]
        return [*for_usual_sizes(privacy, sites=sites), caveat(privacy, sites=sites), left]

    def run(self, out: Path | str | None = None, **options: Any) -> Path:
        """Train, or resume, and return the results' folder. See `launcher.launch`."""
        from mmsub_server.launcher import launch

        return launch(self, out, **options)

    def status(self) -> Status:
        sites = ", ".join(self.register.sites) or "none"
        if not self.agreement_file.exists():
            return Status(note=f"Enrolled sites: {sites}.")
        return read_status(self.folder, self.agreement.fingerprint)


def _deployed_study(study: StudyLike, overrides: Mapping[str, Any] | None) -> Study:
    """Sites require differential privacy by default, so only a stated `null` goes without."""
    loaded = load_study(study, overrides)
    # Overriding a `Study` states all of its keys, so ask the original.
    original = study if isinstance(study, Study) else loaded
    if "epsilon" in original.privacy.model_fields_set or "privacy.epsilon" in (overrides or {}):
        return loaded
    if loaded.privacy.epsilon is None:
        log.info("The study states no privacy.epsilon, so it starts at %d.", DEFAULT_EPSILON)
    return load_study(loaded, {"privacy.epsilon": loaded.privacy.epsilon or DEFAULT_EPSILON})
