"""A coordinator's jobs, from its folder alone."""

from mmsub.deployment.check_in import Decision
from mmsub.deployment.overview import FINISHED, WITHDRAWN, JobSummary, Overview
from mmsub.deployment.status import AWAY, Status
from mmsub_server.folder import CoordinatorFolder, Entry

_UNDECIDED = (Decision.NOT_RECEIVED, Decision.WAITING, Decision.APPROVED)


def overview_of(coordinator: CoordinatorFolder, status: Status) -> Overview:
    live = status.links if status.running else {}
    links = {site: live.get(site, AWAY) for site in coordinator.register.sites}
    return Overview(
        **dict(status) | {"links": links},
        name=f"Coordinator at {coordinator.invitation.address}",
        jobs=tuple(summary_of(coordinator, one, status) for one in coordinator.entries().values()),
    )


def summary_of(coordinator: CoordinatorFolder, entry: Entry, status: Status) -> JobSummary:
    agreement = entry.agreement
    reached = coordinator.milestones(agreement.fingerprint)
    lost = f" Lost on the way: {', '.join(sorted(reached.departed))}." * bool(reached.departed)
    note = (reached.note + lost).strip()
    if reached.written and reached.out:
        return JobSummary.of(
            agreement,
            state=FINISHED,
            sites=reached.sites,
            date=reached.finished,
            note=note,
            results=str(reached.out),
            model=str(reached.out / "model") if agreement.gives_model else "",
        )
    if entry.withdrawn:
        return JobSummary.of(agreement, state=WITHDRAWN, date=entry.proposed)
    sites = reached.taking_part(agreement, entry.without)
    decisions = {site: reached.decisions.get(site, Decision.NOT_RECEIVED) for site in sites}
    state = "approved" if set(decisions.values()) == {Decision.APPROVED} else "waiting"
    if status.running and status.agreement == agreement.fingerprint:
        state = "running"
    elif any(decision not in _UNDECIDED for decision in decisions.values()):
        state = "declined"
    elif reached.note:
        state = "stopped"
    said = {site: decision.value for site, decision in decisions.items()}
    # Where agreements go by hand, the coordinator does not hear what each site has decided.
    return JobSummary.of(
        agreement,
        state=state,
        date=entry.proposed,
        note=note,
        decisions=said if reached.decisions or status.stage == "serving" else {},
    )
