"""A security officer's way back from a ledger or an audit log that is lost, old or damaged."""

import math
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably
from mmsub_client.gate import audit
from mmsub_client.gate.ledger import Ledger
from mmsub_client.gate.store import (
    AUDIT_FILE,
    ledger_files,
    load_ledger_file,
    read_ledger,
    save_ledger,
)


def recover(
    folder: Path, *, officer: str, reason: str, spent: float | None, on_gap: Callable[[], None]
) -> Ledger:
    """Go on from the newer ledger that is whole. What is spent can only rise.

    Args:
        spent: The epsilon that other records show, such as a printed audit.
        on_gap: Called before anything is written, if no ledger knows of all that left.
    """
    if not (officer.strip() and reason.strip()):
        raise MmsubError("A recovery is recorded, so give both --officer and --reason.")
    log_file, found = folder / AUDIT_FILE, ""
    try:
        audit.verified_lines(log_file, read_ledger(folder))
    except MmsubError as error:
        found = str(error).replace(audit.REMEDY, "").strip()
    if not found and spent is None:
        raise MmsubError(
            "The ledger and the audit log agree. If they come from a backup, add --spent with the "
            "epsilon that this site has spent in all."
        )

    whole = []
    for path in ledger_files(folder):
        with suppress(MmsubError):
            whole.append(load_ledger_file(path))
    ledger = max(whole, key=lambda one: one.saves, default=Ledger())
    logged = log_file.read_bytes().count(b"\n") if log_file.exists() else 0
    current = bool(whole) and logged <= ledger.audit_lines + 1
    if spent is None and not current:
        raise MmsubError(
            "No ledger here knows of all that left. Add --spent with the epsilon that this site "
            "has spent in all. If in doubt, add up the epsilon of every study that it approved."
        )
    # The audit prints three decimals.
    if spent is not None and not ledger.epsilon - 5e-4 <= spent < math.inf:
        raise MmsubError(f"--spent must be at least the {ledger.epsilon:.3f} that a ledger shows.")
    if not current or (spent or 0) > ledger.epsilon + 5e-4:
        on_gap()
        ledger.raise_to(spent or 0)

    folder.mkdir(exist_ok=True, mode=0o700)
    prefix = f"before-recovery-{datetime.now(UTC):%Y-%m-%d}-"
    kept = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
    for path in (*ledger_files(folder), log_file):
        if path.exists():
            shutil.copy(path, kept)
    event = {
        "agreement": "",
        "event": "recovery",
        "officer": officer,
        "reason": reason,
        "found": found,
        "epsilon": ledger.epsilon,
        "kept_in": kept.name,
        "ledger_ended_in": ledger.audit_hash,
    }
    try:
        lines = audit.verified_lines(log_file, ledger)[: ledger.audit_lines]
    except MmsubError:
        lines, ledger.audit_lines, ledger.audit_hash = [], 0, ""
    write_durably(log_file, b"".join(lines))
    audit.append(log_file, event, ledger)
    save_ledger(folder, ledger)
    return ledger
