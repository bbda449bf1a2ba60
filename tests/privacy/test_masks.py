from itertools import combinations

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from mmsub._util.errors import MmsubError
from mmsub.federation import fixed_point
from mmsub.federation.refusal import Code
from mmsub.learning.statistics import FeatureCounts
from mmsub.privacy.masks import Masker, neighbours
from tests.support import make_study, with_features

COUNTS = FeatureCounts(modality="x", patients=None, width=8)
OTHER_COUNTS = FeatureCounts(modality="y", patients=None, width=5)


def maskers(count):
    keys = {
        f"s{n:02}": X25519PrivateKey.from_private_bytes(bytes([n + 1]) * 32) for n in range(count)
    }
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in keys.items()}
    return {
        name: Masker(name, key, public, agreement="a", colluding_sites=1)
        for name, key in keys.items()
    }


@given(
    st.integers(1, 14),
    st.lists(st.sampled_from([1, 3, 50, 40_000]), min_size=1, max_size=3),
    st.randoms(),
)
def test_masks_cancel_for_any_mix_of_questions_and_holders(count, sizes, random):
    sites = maskers(count)
    groups = [sorted(random.sample(list(sites), random.randint(1, count))) for _ in sizes]
    answers = [
        {name: np.full(size, 7, np.uint64) for name in group}
        for size, group in zip(sizes, groups, strict=True)
    ]
    for name, masker in sites.items():
        masker.mask([(a[name], list(a)) for a in answers if name in a], round_digest="r")
    for answer in answers:
        assert (sum(answer.values()) == 7 * len(answer)).all()


@given(st.integers(2, 12), st.text(min_size=1))
def test_one_sites_message_looks_uniform_and_differs_by_round(count, digest):
    sites = maskers(count)
    first, second = np.zeros((2, 4096), np.uint64)
    sites["s00"].mask([(first, list(sites))], round_digest=digest)
    sites["s00"].mask([(second, list(sites))], round_digest=digest + "x")
    for words in (first, first - second):
        assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-5


def test_no_part_of_a_mask_comes_twice_in_a_round(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    sites, words = maskers(2), np.zeros((2, 1_100_001), np.uint64)
    sites["s00"].mask([(answer, list(sites)) for answer in words], round_digest="r")
    assert np.diff(np.sort(words, axis=None)).all()


def test_a_partners_invalid_key_fails_a_round_before_any_patient_is_read(hospitals, monkeypatch):
    study = hospitals(make_study(), trust_coordinator=True)
    study.gates["site0"]._masker._peer_keys["site1"] = "0" * 64
    monkeypatch.setattr(FeatureCounts, "answer", lambda *_: pytest.fail("patients were read"))
    with pytest.raises(MmsubError, match="mask key of site1 is not valid"):
        study.ask(COUNTS)


@pytest.mark.parametrize(("count", "colluding"), [(14, 7), (14, 8), (13, 9), (20, 2)])
def test_the_honest_sites_stay_joined_by_masks(count, colluding):
    names = [f"s{n:02}" for n in range(count)]
    peers = {name: neighbours(name, names, colluding_sites=colluding) for name in names}
    joined = np.array([[other in peers[name] for other in names] for name in names])
    for honest in combinations(range(count), count - colluding):
        assert sparse.csgraph.connected_components(joined[np.ix_(honest, honest)])[0] == 1


def test_masks_do_not_cancel_between_sites_that_were_asked_different_things(hospitals):
    study = hospitals(make_study(), trust_coordinator=True)
    lookalike = FeatureCounts(modality="x", patients=99, width=8)
    same = sum(study.ask(COUNTS, site=name) for name in study.gates)
    assert fixed_point.decode(same, sites=4)[0] == sum(
        len(c.inputs["x"]) for c in study.cohorts.values()
    )
    mixed = sum(
        study.ask(lookalike if name == "site0" else COUNTS, site=name, number=1)
        for name in study.gates
    )
    with pytest.raises(OverflowError):
        fixed_point.decode(mixed, sites=4)


def test_a_mask_never_covers_a_second_answer_even_after_a_restart(hospitals):
    study = hospitals(make_study(), trust_coordinator=True)
    first = study.ask(COUNTS)
    study.start("site0")
    assert np.array_equal(study.ask(COUNTS), first)
    assert study.refusal(OTHER_COUNTS).code is Code.ALREADY_ANSWERED

    next((study.folder / "site0" / "answers").glob("*/*")).unlink()
    assert study.refusal(OTHER_COUNTS).code is Code.ALREADY_ANSWERED
    assert np.array_equal(study.ask(COUNTS), first)


def test_a_site_whose_data_changed_says_so(hospitals):
    study = hospitals(make_study(), trust_coordinator=True)
    study.ask(COUNTS)
    study.cohorts["site0"] = with_features(study.cohorts["site0"], "y", lambda y: y + 1e-6)
    study.start("site0")
    assert study.refusal(COUNTS, number=1).code is Code.DATA_CHANGED


def test_the_set_of_sites_changes_only_with_the_consent_of_those_left_behind(hospitals):
    three = ["site0", "site1", "site2"]
    study = hospitals(make_study(), trust_coordinator=True)
    study.ask(COUNTS)
    assert study.refusal(COUNTS, sites=three).code is Code.SITES

    study = hospitals(make_study(), trust_coordinator=True, may_be_left_behind=True)
    assert not np.array_equal(study.ask(COUNTS), study.ask(COUNTS, sites=three))
    assert study.refusal(COUNTS, number=1).code is Code.SITES
    assert study.refusal(COUNTS, sites=["site0", "site1", "site3"]).code is Code.SITES
    assert study.refusal(COUNTS, sites=three[:2]).code is Code.FLOORS
