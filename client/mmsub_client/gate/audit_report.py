"""The audit log, verified and set out for a security officer."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

from mmsub_client.gate import audit
from mmsub_client.gate.ledger import Ledger
from mmsub_client.gate.store import AUDIT_FILE, read_ledger


def audit_report(folder: Path) -> str:
    """Raises `MmsubError` if a line of the log was edited, removed or added."""
    ledger = read_ledger(folder)
    lines = audit.verified_lines(folder / AUDIT_FILE, ledger)
    if not lines:
        return "Nothing has left this site."
    report = []
    entries = audit.entries(lines, folder / AUDIT_FILE)
    for agreement, group in groupby(entries, key=lambda entry: entry["agreement"]):
        of_study = list(group)
        study = f"Study {of_study[0].get('study')!r}, approved as {agreement}"
        report += [study if agreement else "Recovery"]
        report += [f"  {entry['time']}  {_describe(entry)}" for entry in of_study]
    return "\n".join([*report, "", *_summary(ledger)])


def _describe(entry: dict[str, Any]) -> str:
    if entry["event"] == "refusal":
        return f"refused, and sent only this: {entry['text']}"
    if entry["event"] == "gap":
        return "the coordinator knew of rounds that the ledger lacked, so the study counts in full"
    if entry["event"] == "recovery":
        return (
            f"{entry['officer']!r} set the spent epsilon at {entry['epsilon']:.3f}, because "
            f"{entry['reason']!r}. Found: {entry['found'] or 'no fault in the files.'} "
            f"The earlier files are in {entry['kept_in']}."
        )
    questions = "; ".join(
        f"{question['kind']} of {', '.join(question['modalities']) or 'all patients'} "
        f"({sum(map(math.prod, question['shapes'].values())):,} numbers, "
        f"{'masked' if question['masked_among'] > 1 else 'NOT MASKED'})"
        for question in entry["questions"]
    )
    privacy = "no noise" if entry["epsilon"] is None else f"epsilon so far {entry['epsilon']:.3f}"
    again = ", sent again" if entry["event"] == "replay" else ""
    return (
        f"round {entry['round']} ({entry['stage']}{again}): {questions or 'nothing asked'}; "
        f"{entry['bytes']:,} bytes, SHA-256 {entry['sha256'][:16]}; {privacy}"
    )


def _summary(ledger: Ledger) -> list[str]:
    summary = [
        f"The log is whole: {ledger.audit_lines} lines, ending in {ledger.audit_hash}.",
        "Keep that hash elsewhere, to show later that the log and the ledger were not both redone.",
        f"Privacy spent by all studies: epsilon {ledger.epsilon:.3f}, for the patient worst off.",
    ]
    if trusting := sum(run.epsilon is None for run in ledger.runs):
        summary.append(f"Runs without differential privacy, which no epsilon covers: {trusting}.")
    return summary
