"""A site knows its data and its patients again, whatever a study makes it read."""

from dataclasses import replace

import numpy as np
import pytest

from mmsub.data.loading import read_cohort
from mmsub.federation.agreement import Agreement
from mmsub.jobs.base import Plan
from mmsub.privacy.policy import Policy
from mmsub.slides.bags import Bag, Graphs
from mmsub_client.gate.budget import Budgets, enlist
from mmsub_client.gate.ledger import Ledger
from mmsub_client.gate.patients import PatientLists
from tests.support import CLASSES, make_cohort, make_study


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (np.int8([0, 1, 0]), np.int8([1, 0, 0])),
        ({"age": 61.0}, {"age": 62.0}),
        (Bag((), (5, 3)), Bag((), (5, 4))),
        (Graphs((), "one"), Graphs((), "other")),
    ],
    ids=["gene calls", "record", "patches", "graphs"],
)
def test_the_datas_digest_covers_what_only_networks_read(before, after):
    cohort = make_cohort(1, {"x": 3})

    def digest(details):
        return replace(cohort, inputs={"x": replace(cohort.inputs["x"], details=[details])}).digest

    assert digest(before) != digest(after)


def two_readings(folder):
    """The labels name samples, and only one of the studies reads the table that says whose."""
    files = {
        "labels": "sample_id,label\n" + "".join(f"S{n},{CLASSES[0]}\n" for n in range(3)),
        "x": "sample_id,a,b\n" + "".join(f"S{n},1,2\n" for n in range(3)),
        "clinical": "patient_id,sample_id,age\n" + "".join(f"P{n},S{n},50\n" for n in range(3)),
    }
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    data = {
        "labels": {"path": folder / "labels.csv", "column": "label"},
        "modalities": {name: folder / f"{name}.csv" for name in ("x", "clinical")},
    }
    clinical = {
        "modalities.clinical": {"fields": {"age": {"type": "numerical", "range": [0, 120]}}}
    }
    studies = make_study(["x"], **clinical), make_study(["x"])
    return [read_cohort(study, data, for_training=True) for study in studies]


@pytest.mark.parametrize("order", [1, -1])
def test_a_study_that_reads_other_tables_gets_no_second_budget(tmp_path, order):
    first, second = two_readings(tmp_path)[::order]
    assert set(first.patients).isdisjoint(second.patients)
    policy, ledger, lists = Policy(), Ledger(), PatientLists()
    sites = {"a": policy.card(["x"], mask_key="0" * 64)}
    agreement = Agreement(study=make_study(["x"], **{"privacy.epsilon": 8}), sites=sites, nonce="")
    before = Budgets(Plan(agreement), policy, ledger, lists, first, None)
    assert before.taking_part.all()
    ledger.charge_in_full(agreement, ["a"], first.digest)
    enlist(ledger, lists, ledger.runs, before.covered)
    assert not Budgets(Plan(agreement), policy, ledger, lists, second, None).taking_part.any()
