"""A hospital's jobs and budget, from its folder alone. It reads no patient."""

from datetime import datetime
from typing import Any

from mmsub.deployment.check_in import Decision
from mmsub.deployment.documents import results_folder
from mmsub.deployment.overview import FINISHED, WITHDRAWN, Budget, JobSummary, Overview
from mmsub.deployment.status import Status
from mmsub_client.folder import HospitalFolder
from mmsub_client.gate import audit
from mmsub_client.gate.store import AUDIT_FILE, read_ledger
from mmsub_client.proposals import Proposals


def overview_of(hospital: HospitalFolder, status: Status) -> Overview:
    proposals, sent, jobs = Proposals(hospital), _sent(hospital), {}
    for agreement in proposals:
        decision, objections = proposals.decision(agreement), hospital.objections(agreement)
        is_refused = decision is Decision.AGAINST_POLICY
        jobs[agreement.fingerprint] = JobSummary.of(
            agreement,
            state="refused" if is_refused else decision.value,
            date=_date(proposals.received(agreement.fingerprint)),
            note="\n".join(objections) if is_refused else "",
        )
    for fingerprint in hospital.approved:
        approval = hospital.approval(fingerprint)
        agreement, mark = approval.agreement, hospital.end_mark_of(fingerprint)
        if ending := hospital.ending(fingerprint):
            results = results_folder(hospital.folder, agreement)
            is_lost = agreement.gives_model and not (results / "model").is_dir()
            jobs[fingerprint] = JobSummary.of(
                agreement,
                state=FINISHED,
                date=ending.date or _date(mark.stat().st_mtime),
                sites=ending.sites or tuple(agreement.sites),
                note="Its model is not here. `mmsub client fetch` asks for it." * is_lost,
                results=str(results) if results.exists() or is_lost else "",
                model=str(results / "model") if agreement.gives_model else "",
            )
        elif fingerprint not in jobs or jobs[fingerprint].state == Decision.APPROVED:
            is_running = status.running and status.agreement == fingerprint
            state = "running" if is_running else Decision.APPROVED.value
            jobs[fingerprint] = JobSummary.of(agreement, state=state, date=approval.date)
    for fingerprint, own in sent.items():
        # Its approval was withdrawn, or release 0.1.0 kept only a later one.
        state = FINISHED if hospital.end_mark_of(fingerprint).exists() else WITHDRAWN
        terms = {"fingerprint": fingerprint, "job": "job", "sites": (), "epsilon": None}
        known = dict(jobs[fingerprint]) if fingerprint in jobs else {**terms, "state": state}
        jobs[fingerprint] = JobSummary(**own | known | {key: own[key] for key in _TALLIES})
    ledger, policy = read_ledger(hospital.store_folder), hospital.policy
    limit, groups = policy.epsilon_budget, [(), *ledger.groups]
    left = min(ledger.spent(group).left(limit, policy.max_delta) for group in groups)
    return Overview(
        **dict(status),
        name=hospital.profile.name,
        jobs=tuple(sorted(jobs.values(), key=lambda job: job.date)),
        budget=Budget(limit=limit, spent=ledger.epsilon, left=left),
    )


_TALLIES = ("answers", "bytes_sent", "epsilon_spent")


def _sent(hospital: HospitalFolder) -> dict[str, dict[str, Any]]:
    """What the audit log says has left, by agreement. `audit` verifies the log."""
    path, sent = hospital.store_folder / AUDIT_FILE, dict[str, dict[str, Any]]()
    for entry in audit.entries(audit.whole_lines(path), path):
        if entry.get("event") in ("answer", "replay"):
            before = sent.get(entry["agreement"], {"answers": 0, "bytes_sent": 0})
            sent[entry["agreement"]] = {
                "study": entry["study"],
                "date": entry["time"],
                "answers": before["answers"] + 1,
                "bytes_sent": before["bytes_sent"] + entry["bytes"],
                "epsilon_spent": entry["epsilon"],
            }
    return sent


def _date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(" ", "seconds")
