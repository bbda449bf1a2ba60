from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsub._util.errors import MmsubError
from mmsub.federation import fixed_point
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import together
from mmsub.jobs.train.stages import train
from mmsub_simulation.hospitals import federate, open_gates
from tests.support import make_cohort, make_study, run, wiretap, with_features


def test_work_done_together_shares_rounds_and_gets_its_own_totals():
    def doubling(value, rounds):
        for _ in range(rounds):
            value = (yield [value, 0])[0]
        return value

    steps = together({"long": doubling(1, 3), "none": doubling(7, 0), "short": doubling(5, 1)})
    rounds = [next(steps)]
    with pytest.raises(StopIteration) as finished:
        while True:
            rounds.append(steps.send([2 * question for question in rounds[-1]]))
    assert rounds == [[1, 0, 5, 0], [2, 0], [4, 0]]
    assert finished.value.value == {"long": 8, "none": 7, "short": 10}


@given(st.lists(st.floats(-1e22, 1e22), min_size=1, max_size=40))
def test_limbs_carry_a_sum_of_any_size(values):
    total = sum(
        fixed_point.encode([fixed_point.split_into_limbs(np.array(value))], sites=len(values))
        for value in values
    )
    found = fixed_point.join_limbs(fixed_point.decode(total, sites=len(values)))
    assert found == pytest.approx(sum(values), abs=1e-14 * max(map(abs, values)) + 1e-18)


@pytest.mark.parametrize("halved", [0, 2])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e10, -1e10])
def test_overflow_is_an_error(value, halved):
    with pytest.raises(OverflowError):
        fixed_point.encode([np.array([0, value])], sites=1, halved=halved)


@pytest.mark.parametrize("size", [1, 2, 7, 2_200_001])
def test_half_words_add_up_and_a_changed_word_shows(size, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    values = np.random.default_rng(size).uniform(-2.6, 2.6, (3, size)).astype(np.float32)
    total = sum(fixed_point.encode([own, np.array(0.5)], sites=3, halved=size) for own in values)
    assert len(total) == fixed_point.word_count(size + 1, halved=size) == -(-size // 2) + 2
    assert fixed_point.decode(total, sites=3, halved=size).tolist() == [1.5]
    found = fixed_point.decode_halved(total.copy(), size)
    np.testing.assert_allclose(found, values.sum(axis=0, dtype=float), rtol=1e-7, atol=1e-8)
    total[len(total) // 2 - 1] ^= 1 << 63
    with pytest.raises(OverflowError):
        fixed_point.decode(total, sites=3, halved=size)


def test_half_words_out_of_their_range_spoil_no_other_number():
    values = [np.array([1000.0, -1, -1000, 2]), np.array(3.0)]
    total = sum(fixed_point.encode(values, sites=2, halved=4) for _ in range(2))
    assert fixed_point.decode(total, sites=2, halved=4).tolist() == [6]


def test_a_digest_covers_every_block_whatever_the_cores(monkeypatch):
    values, digests = np.zeros(2_200_001, np.float32), []
    for threads, changed in (("1", []), ("2", []), ("2", [0]), ("2", [1 << 18]), ("2", [-1])):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        values[:], values[changed] = 0, 1
        digests.append(ArrayBundle({"values": values}).digest)
    assert digests[0] == digests[1] and len(set(digests)) == 4
    # Agreements store digests, so neither the blocks nor the way they are hashed may change.
    assert digests[0].startswith("49a5e1c26be72eec")


def test_a_site_holds_only_its_own_patients():
    cohort = make_cohort()
    site_of = dict(zip(cohort.patients, cohort.sites, strict=True))
    for site in (gate.site for gate in open_gates(make_study(), cohort)):
        for inputs in site.cohort.inputs.values():
            assert {site_of[patient] for patient in inputs.patients} == {site.name}
            assert inputs.features.base is None


def test_a_sites_error_reaches_the_coordinator_without_its_text(monkeypatch):
    gates = open_gates(make_study(), make_cohort())

    def fail(modality):
        raise ValueError("PATIENT00007 in /data/secret.csv")

    monkeypatch.setattr(gates[1].site, "inputs", fail)
    with pytest.raises(MmsubError, match="site1") as raised, wiretap() as messages:
        federate(gates, train)
    assert messages and b"PATIENT" not in b"".join(messages) + str(raised.value).encode()


def test_sites_whose_features_differ_are_stopped_before_training():
    gates = open_gates(make_study(), make_cohort())
    inputs = gates[0].site.cohort.inputs
    inputs["y"] = replace(inputs["y"], layout="another encoder")
    with pytest.raises(MmsubError, match="sites' y features differ"):
        federate(gates, train)


def test_a_modality_that_nobody_holds_is_an_error_unless_optional():
    with pytest.raises(MmsubError, match="No site holds z"):
        run(make_study(["x", "y", "z"]), make_cohort())
    outcome = run(make_study(["z", "x", "y"], **{"modalities.z.optional": True}), make_cohort())
    assert outcome.record["left_out"] == ["z"]


def test_a_modality_with_nothing_to_learn_from_is_named():
    with pytest.raises(MmsubError, match="No feature of y varies"):
        run(make_study(), with_features(make_cohort(), "y", lambda y: y * 0 + 3.3))


def test_the_same_seed_gives_the_same_bytes_and_another_seed_does_not():
    first, again, other = (run(make_study(seed=seed), make_cohort()).model for seed in (1, 1, 2))
    assert first.fusion.digest == again.fusion.digest != other.fusion.digest
