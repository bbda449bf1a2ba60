import multiprocessing
import os
import signal

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.federation.refusal import Code
from mmsub.jobs.train.plan import plan_privacy
from mmsub.learning.training import PatientCounts
from mmsub.privacy.accounting import epsilon_spent
from mmsub_client.gate.audit_report import audit_report
from mmsub_client.gate.store import DiskStore, read_ledger
from tests.support import make_study


def private_study(epsilon):
    return make_study(**{"privacy.epsilon": epsilon})


NOISE = plan_privacy(private_study(8), "xy")["modalities.x.gradients"]
QUESTION = PatientCounts(modalities=("x", "y"), noise=NOISE)


def test_the_budget_adds_up_over_restarts_and_studies(hospitals):
    first = hospitals(private_study(7))
    for number in range(8):
        first.ask(QUESTION, number=number)
        first.start("site0")
    assert first.refusal(QUESTION, number=8).code is Code.BUDGET
    spent = read_ledger(first.folder / "site0").epsilon
    assert spent == epsilon_spent({first.noise[NOISE.release]: 8}, delta=1e-5)

    assert hospitals(private_study(7), nonce="second").refusal(QUESTION).code is Code.BUDGET
    third = hospitals(private_study(3), nonce="third")
    third.ask(QUESTION)
    both = {first.noise[NOISE.release]: 8, third.noise[NOISE.release]: 1}
    found = read_ledger(first.folder / "site0").epsilon
    assert found == pytest.approx(epsilon_spent(both, delta=1e-5))


def test_a_replay_has_the_same_noise_and_costs_nothing(hospitals):
    study = hospitals(private_study(8))
    first = study.ask(QUESTION)
    spent = read_ledger(study.folder / "site0").epsilon
    study.start("site0")
    assert np.array_equal(study.ask(QUESTION), first)
    assert read_ledger(study.folder / "site0").epsilon == spent


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("writes", range(5))
def test_a_kill_at_any_write_never_lowers_what_is_spent(hospitals, writes):
    study = hospitals(private_study(8))
    study.ask(QUESTION)
    before = read_ledger(study.folder / "site0").epsilon

    def answer_until_killed():
        countdown = iter(range(writes, -1, -1))
        os.fsync = lambda file: next(countdown) or os.kill(os.getpid(), signal.SIGKILL)
        study.ask(QUESTION, number=1)

    process = multiprocessing.get_context("fork").Process(target=answer_until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert read_ledger(study.folder / "site0").epsilon >= before
    study.start("site0")
    study.ask(QUESTION, number=1)
    assert read_ledger(study.folder / "site0").epsilon == epsilon_spent({NOISE: 2}, delta=1e-5)
    assert "The log is whole" in audit_report(study.folder / "site0")


@pytest.fixture
def folder(hospitals):
    study = hospitals(private_study(8))
    for number in range(3):
        study.ask(QUESTION, number=number)
    study.stop()
    return study.folder / "site0"


def test_the_report_says_what_left(folder):
    report = audit_report(folder)
    assert report.count("PatientCounts of all patients (23 numbers, masked)") == 3
    assert f"epsilon {epsilon_spent({NOISE: 3}, delta=1e-5):.3f}" in report


@pytest.mark.parametrize("line", range(3))
@pytest.mark.parametrize("change", ["edit", "remove", "repeat"])
def test_a_changed_line_is_detected(folder, line, change):
    lines = (folder / "audit.jsonl").read_text().splitlines(keepends=True)
    edited = lines[line].replace('"bytes": ', '"bytes": 1')
    lines[line] = {"edit": edited, "remove": "", "repeat": lines[line] * 2}[change]
    (folder / "audit.jsonl").write_text("".join(lines))
    for check in (audit_report, DiskStore):
        with pytest.raises(MmsubError, match="was changed"):
            check(folder)


def test_removing_the_ledger_does_not_restore_the_budget(folder):
    (folder / "ledger.json").unlink()
    with pytest.raises(MmsubError, match="ledger is old or was removed"):
        DiskStore(folder)


def test_two_processes_cannot_share_a_ledger(folder):
    first = DiskStore(folder)
    with pytest.raises(MmsubError, match="Another mmsub process"):
        DiskStore(folder)
    first.close()
