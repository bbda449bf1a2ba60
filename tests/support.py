"""Small made-up cohorts, built in memory, and ways to run them through the real apps."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from flwr.common.serde import message_to_proto

from mmsub._util.arrays import softmax
from mmsub.data.cohort import Cohort
from mmsub.inputs import Inputs
from mmsub.jobs.train.stages import train
from mmsub.study import load_study
from mmsub_simulation.grid import LocalGrid
from mmsub_simulation.hospitals import federate, open_gates

CLASSES = ["a", "b", "c"]


def make_study(modalities=("x", "y"), **keys):
    sections = {name: {"kind": "table", "range": [-6, 6]} for name in modalities}
    return load_study({"classes": CLASSES, "modalities": sections}, keys)


def make_cohort(patients=240, widths=None, *, sites=4, absent=0.2, seed=0):
    """Patients with correlated features and a class signal. Each lacks modalities at random."""
    generator = np.random.default_rng(seed)
    widths = widths or {"x": 8, "y": 5}
    ids = [f"PATIENT{number:05}" for number in range(patients)]
    labels = generator.choice(len(CLASSES), patients, p=[0.5, 0.3, 0.2])
    has = generator.random((patients, len(widths))) >= absent
    has[~has.any(axis=1), 0] = True
    inputs = {}
    for (name, width), rows in zip(widths.items(), has.T, strict=True):
        features = generator.normal(size=(patients, width)) + generator.normal(size=(patients, 1))
        features[:, :3] += 1.2 * np.eye(3)[labels]
        names = [f"{name}{column}" for column in range(width)]
        inputs[name] = Inputs(ids, features, names).take(np.flatnonzero(rows))
    return Cohort(
        ids, labels, inputs, [f"site{n}" for n in generator.integers(sites, size=patients)]
    )


def with_features(cohort, modality, change):
    inputs = cohort.inputs[modality]
    changed = replace(inputs, features=change(inputs.features.copy()))
    return replace(cohort, inputs={**cohort.inputs, modality: changed})


@contextmanager
def wiretap():
    """Yield a list that gets the bytes of every message through a `LocalGrid`."""
    seen, push, pull = [], LocalGrid.push_messages, LocalGrid.pull_messages

    def tapped(messages):
        for message in messages:
            for record in message.content.array_records.values() if message.has_content() else ():
                for array in record.values():
                    array.data = bytes(array.data)
            seen.append(message_to_proto(message).SerializeToString())
            yield message

    def tapped_push(grid, messages):
        return push(grid, tapped(messages))

    with patch.multiple(
        LocalGrid, push_messages=tapped_push, pull_messages=lambda *a: tapped(pull(*a))
    ):
        yield seen


def run(study, cohort, **options):
    return federate(open_gates(study, cohort), train, **options)


def fused_probabilities(model, cohort):
    return softmax(model.logits(model.outputs(cohort)))


def run_recording_totals(study, cohort):
    """The outcome, and every question with the total that the coordinator saw."""
    seen = []

    def recorded(steps):
        totals = None
        try:
            while True:
                questions = steps.send(totals)
                totals = yield questions
                copies = [{name: array.copy() for name, array in t.items()} for t in totals]
                seen.extend(zip(questions, copies, strict=True))
        except StopIteration as finished:
            return finished.value

    def work(federation):
        plain_run = federation.run
        federation.run = lambda stage, steps: plain_run(stage, recorded(steps))
        return train(federation)

    return federate(open_gates(study, cohort), work), seen
