"""What the coordinator does with bad, lost, late and repeated replies."""

import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import yaml

from benchmarks._consortium import (
    THREE_HOSPITALS,
    TRUSTING,
    Consortium,
    model_difference,
    split_data,
)
from mmsub._util.errors import MmsubError
from mmsub._version import PROTOCOL
from mmsub.federation.refusal import Code
from mmsub.learning.training import FeatureSchema, take_inventory
from mmsub_client.client_app import build_client_app
from mmsub_client.site_gate import SiteGate
from mmsub_server.federation import Federation
from mmsub_simulation.grid import LocalGrid
from mmsub_simulation.simulation import simulate
from tests.support import wiretap

NODES = {"A": 100, "B": 101, "C": 102}


class Stop(Exception):
    pass


@pytest.fixture
def gates(consortium):
    opened = {name: SiteGate(hospital) for name, hospital in consortium.hospitals.items()}
    yield opened
    for gate in opened.values():
        gate.close()


def apps_of(gates):
    return {NODES[name]: build_client_app(lambda _, g=gate: g) for name, gate in gates.items()}


def count(grid, gates, **options):
    federation = Federation(grid, gates["A"].agreement, nodes=NODES, **options)
    federation.call_roll()
    layouts = dict.fromkeys(("cnv", "clinical", "image"), FeatureSchema(1, ""))
    return federation.run("inventory", take_inventory(federation.agreement.study, layouts, None))


def garbage(frame):
    return np.random.default_rng(0).bytes(len(frame))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frames: [], "B sent a malformed answer"),
        (lambda frames: [b"{", *frames[1:]], "B sent a malformed answer"),
        (
            lambda frames: [*frames[:-1], frames[-1] + bytes(8)],
            "B sent an answer of the wrong size",
        ),
        (lambda frames: frames[:-1], "B sent an answer of the wrong size"),
        (lambda frames: [*frames[:-1], garbage(frames[-1])], "do not add up"),
        (lambda f: [*f[:-1], np.full(len(f[-1]) // 8, np.nan).tobytes()], "do not add up"),
        (lambda f: [f[0].replace(b'"B"', b'"A"'), *f[1:]], "B answered in another site's name"),
        (lambda f: [f[0].replace(b't":"', b't":"0'), *f[1:]], "B answered another question"),
    ],
)
def test_a_bad_answer_stops_the_run(gates, spoil, message):
    honest = gates["B"].reply
    gates["B"].reply = lambda frames: spoil(sent) if len(sent := honest(frames)) > 1 else sent
    with pytest.raises(MmsubError, match=message):
        count(LocalGrid(apps_of(gates)), gates)


def test_a_value_that_is_not_finite_never_leaves(consortium, gates):
    gates["B"].site.cohort.inputs["cnv"].features[0, 0] = np.inf
    with pytest.raises(MmsubError, match=r"B did not answer \((OUT_OF_RANGE|FAILED)"):
        consortium.coordinator.run(open_grid=lambda *_: nullcontext(LocalGrid(apps_of(gates))))
    assert not list(consortium.folder.rglob("model"))


def test_an_errors_text_stays_at_the_site(gates):
    def fail(frames):
        raise KeyError("DEMO-B001")

    gates["B"].reply = fail
    with pytest.raises(MmsubError, match=Code.FAILED.text), wiretap() as seen:
        count(LocalGrid(apps_of(gates)), gates)
    assert seen and b"DEMO" not in b"".join(seen)


class UnsteadyGrid(LocalGrid):
    """C joins late and leaves with its first message. Every reply comes again with the next."""

    polls, lost, earlier = 0, False, ()

    def get_node_ids(self):
        self.polls += 1
        return [node for node in super().get_node_ids() if node != NODES["C"] or self.polls > 2]

    def pull_messages(self, message_ids):
        yield from self.earlier
        for message_id in message_ids:
            if self._waiting[message_id].metadata.dst_node_id == NODES["C"] and not self.lost:
                self.lost, self.polls = message_id, 0
            elif message_id != self.lost:
                (reply,) = super().pull_messages([message_id])
                self.earlier += (reply,)
                yield from (reply, reply)


def test_a_missing_site_is_named_and_waited_for(gates):
    grid, awaited = UnsteadyGrid(apps_of(gates)), []
    inventory = count(grid, gates, on_wait=lambda stage, _, sites: awaited.append((stage, *sites)))
    assert grid.lost
    assert awaited.count(("roll call", "C")) > 1
    assert inventory.classes.sum() == sum(len(gate.site.cohort) for gate in gates.values())


def test_a_changed_study_is_refused(consortium, gates):
    changed = consortium.coordinator.propose(overrides={"seed": 1})
    with pytest.raises(MmsubError, match="NOT_APPROVED"):
        Federation(LocalGrid(apps_of(gates)), changed).call_roll()


@pytest.mark.parametrize(("step", "older"), [(1, "The site"), (-1, "The coordinator")])
def test_another_protocol_names_who_must_upgrade(gates, monkeypatch, step, older):
    monkeypatch.setattr("mmsub.federation.wire.PROTOCOL", PROTOCOL + step)
    with pytest.raises(MmsubError, match=f"{older} speaks an older protocol.*must upgrade"):
        count(LocalGrid(apps_of(gates)), gates)
    assert not any(gate.store.ledger.runs for gate in gates.values())


def run_until_a_falls_silent(consortium, rounds, **options):
    """Run with fresh gates, and stop when A has answered so many rounds."""
    gates = {name: SiteGate(hospital) for name, hospital in consortium.hospitals.items()}
    apps = apps_of(gates)
    answer, answered = apps[NODES["A"]], []

    def falter(message, context):
        if len(answered) == rounds:
            raise Stop
        answered.append(message)
        return answer(message, context)

    grid = LocalGrid({**apps, NODES["A"]: falter})
    try:
        return consortium.coordinator.run(open_grid=lambda *_: nullcontext(grid), **options)
    finally:
        for gate in gates.values():
            gate.close()


def test_going_on_without_a_site_that_has_contributed_needs_its_consent(consortium):
    with pytest.raises(Stop):
        run_until_a_falls_silent(consortium, 4)
    with pytest.raises(MmsubError, match="C may have contributed, and has not consented"):
        consortium.coordinator.run(without=["C"])
    # The sites hold to this whatever the coordinator remembers.
    for record in consortium.coordinator.folder.glob("runs/*"):
        record.unlink()
    with pytest.raises(MmsubError, match=r"\(SITES\)"):
        run_until_a_falls_silent(consortium, None, without=["C"])


@pytest.mark.parametrize("contributed", [True, False])
def test_going_on_without_a_site_gives_the_others_model(tmp_path, study, sites, split, contributed):
    policy = {**TRUSTING, "may_be_left_behind": contributed}
    consortium = Consortium(tmp_path, study, sites, policy=policy)
    with pytest.raises(Stop):
        run_until_a_falls_silent(consortium, 6 if contributed else 0)
    out = run_until_a_falls_silent(consortium, None, without=["C"])

    data = yaml.safe_load(split[1].read_text())
    labels = pd.read_csv(split[1].with_suffix(".csv"))
    data["labels"]["path"] = labels[labels["hospital"] != "C"]
    del data["site_modalities"]["C"]
    # The run with C cannot resume, so its answers have gone.
    assert len(list(consortium.hospitals["A"].store_folder.glob("answers/*"))) == 1
    simulate(study, data, tmp_path / "two")
    assert model_difference(out / "model", tmp_path / "two" / "model") == 0


def test_a_site_whose_data_changed_says_so(tmp_path, study, synthetic_files):
    sites, _ = split_data(synthetic_files[1], THREE_HOSPITALS, tmp_path)
    consortium = Consortium(tmp_path, study, sites)
    with pytest.raises(Stop):
        run_until_a_falls_silent(consortium, 4)
    labels = sites["B"].with_suffix(".csv")
    labels.write_text(labels.read_text().replace("LumA", "LumB", 1))
    with pytest.raises(MmsubError, match="Its data changed in mid-run"):
        run_until_a_falls_silent(consortium, None)
    assert "data changed" in consortium.coordinator.status().note


def test_an_earlier_run_is_built_on_and_never_replaced(consortium, simulated):
    first = run_until_a_falls_silent(consortium, None)
    consortium.agree(again=True)
    with pytest.raises(MmsubError, match="same --from"):
        consortium.coordinator.run(start_from=first)
    consortium.agree(again=True, start_from=first)
    with pytest.raises(MmsubError, match="already exists"):
        consortium.coordinator.run(first)
    second = run_until_a_falls_silent(consortium, None, start_from=first)
    record = json.loads((second / "run.json").read_text())
    assert all(modality["reused"] for modality in record["modalities"].values())
    assert model_difference(first / "model", simulated) == 0
