"""`mmsub client doctor`: whether this site could run now, and what to do if not."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from mmsub._util.errors import MmsubError
from mmsub_client.connection import (
    ProxyTrouble,
    Unreachable,
    WrongCertificate,
    WrongClock,
    WrongProtocol,
    connect,
    proxy_for,
)
from mmsub_client.folder import HospitalFolder, read_local_cohort
from mmsub_client.machine import find_device


class Finding(NamedTuple):
    check: str
    outcome: Literal["ok", "FAILED", "skipped"]
    text: str

    def __str__(self) -> str:
        return f"{self.outcome:8}{self.check:14}" + self.text.replace("\n", "\n" + " " * 22)


def diagnose(hospital: HospitalFolder) -> list[Finding]:
    approved = hospital.approval_file.exists() and not hospital.end_mark.exists()
    study = hospital.agreement.study if approved else hospital.profile.invitation.study
    return [
        _checked("data", lambda: _data(hospital, approved)),
        _checked("GPU", lambda: find_device(study, hospital.profile.data).text),
        *_network(hospital),
    ]


def _checked(check: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", look())
    except MmsubError as error:
        return Finding(check, "FAILED", str(error))


def _data(hospital: HospitalFolder, approved: bool) -> str:
    if approved:
        cohort, objections = hospital.examine(hospital.agreement)
        if objections:
            raise MmsubError("\n".join(objections))
    else:
        profile = hospital.profile
        cohort = read_local_cohort(profile.invitation.study, profile.data, hospital.policy)
    held = ", ".join(f"{len(inputs)} with {name}" for name, inputs in cohort.inputs.items())
    return f"{len(cohort)} patients: {held}.{'' if approved else ' No approved study is open.'}"


def _network(hospital: HospitalFolder) -> list[Finding]:
    """One sign-in passes each of these in turn, so its error shows how far it got."""
    invitation = hospital.profile.invitation
    proxy = proxy_for(invitation.address)
    steps: dict[str, tuple[type[MmsubError], str]] = {
        "proxy": (ProxyTrouble, f"Through {proxy}." if proxy else "None is set in HTTPS_PROXY."),
        "reachability": (Unreachable, f"{invitation.address} answers."),
        "certificate": (WrongCertificate, "It is in date, and from the invitation's authority."),
        "enrolment": (MmsubError, "The coordinator accepts this site's key."),
        "clock": (WrongClock, "It agrees with the coordinator's."),
        "protocol": (WrongProtocol, "It is the coordinator's."),
    }
    try:
        with connect(invitation, hospital.keys.node):
            return [Finding(check, "ok", text) for check, (_, text) in steps.items()]
    except MmsubError as error:
        failure = error
    findings: list[Finding] = []
    for check, (kind, text) in steps.items():
        if findings and findings[-1].outcome != "ok":
            findings.append(Finding(check, "skipped", "Fix the failure above first."))
        elif type(failure) is kind:
            findings.append(Finding(check, "FAILED", str(failure)))
        else:
            findings.append(Finding(check, "ok", text))
    return findings
