"""`evaluate` predicts each fold with nothing that it learnt from that fold's labels."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from mmsub_simulation import evaluate

CLASSES, FOLDS, PATIENTS = ["a", "b", "c"], 3, 270
NETWORK = {"kind": "mlp", "hidden": [8], "rounds": 4, "patience": 1, "learning_rate": 0.02}


def outer_hash(patient):
    digest = hashlib.blake2b(f"outer:0:{patient}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def make_cohort():
    """Folds by patient are dealt class by class in the order of a hash, so labels move them.

    Here the classes take turns in that order. Each three neighbours then share a fold, and can
    exchange their labels without moving anybody.
    """
    generator, numbers = np.random.default_rng(0), np.arange(PATIENTS)
    ids = sorted((f"P{number:03}" for number in numbers), key=outer_hash)
    labels = pd.DataFrame(
        {
            "patient_id": ids,
            "label": np.array(CLASSES)[numbers % 3],
            "site": generator.choice([f"site{number}" for number in range(6)], PATIENTS),
        }
    )
    tables = {}
    for name, width in (("x", 6), ("y", 4)):
        values = generator.normal(size=(PATIENTS, width)) + np.eye(3, width)[numbers % 3]
        table = pd.DataFrame(values).add_prefix(name)
        table.insert(0, "patient_id", ids)
        tables[name] = table[(generator.random(PATIENTS) > 0.2) | (name == "x")]
    return labels, tables


@pytest.mark.parametrize(
    ("by", "model"), [("patient", "linear"), ("site", "linear"), ("patient", NETWORK)]
)
def test_a_folds_labels_do_not_reach_its_predictions(by, model):
    if model is NETWORK:
        pytest.importorskip("torch")
    labels, tables = make_cohort()
    sections = {"x": {"kind": "table", "model": model}, "y": {"kind": "table"}}
    study = {"classes": CLASSES, "modalities": sections, "inner_folds": 3, "device": "cpu"}

    def predictions(labels):
        data = {
            "labels": {"path": labels, "column": "label", "site_column": "site"},
            "modalities": {name: {"path": table} for name, table in tables.items()},
        }
        found = evaluate(study, data, folds=FOLDS, by=by, seed=0).predictions
        return found.set_index("patient_id").loc[labels.patient_id]

    before = predictions(labels)
    tested = (before.fold == 0).to_numpy()
    # Folds by site ignore labels, so there the class shares can change too.
    wrong = {"a": "b", "b": "c", "c": "a" if by == "patient" else "b"}
    changed = labels.assign(label=labels.label.mask(tested, labels.label.map(wrong)))
    after = predictions(changed)

    assert after.fold.equals(before.fold)
    assert (after.label != before.label).tolist() == tested.tolist()
    pd.testing.assert_frame_equal(
        after[tested].drop(columns="label"), before[tested].drop(columns="label"), check_exact=True
    )
    # The other folds train on those labels, so the change was one that a model notices.
    moved = (after.filter(regex="^p_") - before.filter(regex="^p_")).abs().max(axis=1)
    assert (moved.groupby(before.fold).mean().drop(0) > 0.02).all()
