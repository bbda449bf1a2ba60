import json
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from mmsub.federation.agreement import Agreement
from mmsub.federation.site import Site
from mmsub.jobs.train.alone import predict_alone
from mmsub.jobs.train.mismatches import mismatches
from mmsub.jobs.train.site_results import site_results
from mmsub.jobs.train.stages import train
from mmsub.report.page import file_names, write_site_report
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import SiteStore
from mmsub_simulation.hospitals import assumed_policy, federate, open_gates, split_into_sites
from tests.support import make_cohort, make_study, run, with_features


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_each_site_gets_the_model_and_a_report_and_sends_nothing_of_it(demo, tmp_path):
    study, cohort, without_folders = demo
    gates = open_gates(study, cohort, folder_of=lambda site: tmp_path / site)

    outcome = federate(gates, train)

    outcome.model.save(tmp_path / "coordinator")
    expected = files(tmp_path / "coordinator")
    assert all(files(tmp_path / f"Site {letter}" / "model") == expected for letter in "ABCDEF")
    assert not any(b"DEMO-" in content or b"Site A" in content for content in expected.values())
    assert outcome.record == without_folders.record
    large, small = (json.loads((tmp_path / f"Site {x}/results.json").read_text()) for x in "AF")
    assert large["alone"]["patients"] == large["federated"]["patients"] == 110
    assert large["federated"]["accuracy"] == outcome.assessment.sites["Site A"]["accuracy"]
    assert small["alone"] is None and "this site has 1" in small["why_not_alone"]
    assert "cannot train alone" in (tmp_path / "Site F" / "report.html").read_text()


def test_training_alone_never_sees_the_labels_that_it_is_tested_on():
    cohort, folds = make_cohort(90), np.arange(90) % 3
    relabelled = replace(cohort, labels=np.where(folds == 0, 0, cohort.labels))
    one, other = (predict_alone(make_study(), own, folds) for own in (cohort, relabelled))
    assert np.array_equal(one[folds == 0], other[folds == 0])
    assert not np.allclose(one[folds == 1], other[folds == 1])
    assert (one.argmax(axis=1) == cohort.labels).mean() > 0.55


def test_a_site_is_told_where_the_federation_loses(tmp_path):
    cohort = make_cohort(120)
    wrong = np.eye(3)[(cohort.labels + 1) % 3]
    model, folds = run(make_study(), cohort).model, np.arange(120) % 2
    results = site_results("a", model, cohort, wrong, folds=folds, patients={"x": 99, "y": 99})
    write_site_report(tmp_path, results, cross_validated=True, shared="nothing")
    assert results["gain"]["accuracy"]["interval"][1] < 0
    assert "Training alone is more accurate here" in (tmp_path / "report.html").read_text()


def test_one_patients_difference_gives_no_verdict(tmp_path, monkeypatch):
    cohort = make_cohort(120)
    alone = np.eye(3)[cohort.labels]
    monkeypatch.setattr("mmsub.jobs.train.site_results.predict_alone", lambda *_: alone)
    federated = np.vstack([np.roll(alone[:1], 1), alone[1:]])
    model, folds = run(make_study(), cohort).model, np.arange(120) % 2
    results = site_results("a", model, cohort, federated, folds=folds, patients={"x": 99, "y": 99})
    write_site_report(tmp_path, results, cross_validated=True, shared="nothing")
    page = (tmp_path / "report.html").read_text()
    assert "do not show which is more accurate" in page and "is more accurate here" not in page


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "the coordinator may have been sent"),
        ({"privacy.masks": False}, "the coordinator could work out"),
        ({"privacy.epsilon": 8}, "were not sent to the coordinator"),
    ],
)
def test_a_sites_page_says_what_it_shared(keys, words, tmp_path):
    cohort = make_cohort(400 if "privacy.epsilon" in keys else 100, sites=3)
    folder_of = {"site0": tmp_path}.get
    federate(open_gates(make_study(**keys), cohort, folder_of=folder_of), train)
    assert words in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("sizes", "willing", "shown"),
    [
        ((60, 50, 40, 30, 20), "", ""),
        ((60, 50, 40, 30, 20), "ab", "ab"),
        ((60, 50, 40, 30, 20), "abcde", "abcde"),
        # Two sites would be left over, and three are the floor.
        ((60, 50, 40, 30, 20), "abc", "bc"),
        ((60, 50, 40, 30, 5), "abcde", "ab"),
        # Three sites are left over, but with under ten patients.
        ((90, 80, 3, 2, 1), "ab", "a"),
    ],
)
def test_own_figures_need_consent_and_expose_nobody_else(sizes, willing, shown):
    study = make_study()
    cohort = make_cohort(sum(sizes), absent=0)
    cohort = replace(cohort, sites=np.repeat([*"abcde"], sizes).tolist())
    base = assumed_policy(study)
    policies = {
        name: base.model_copy(update={"min_sites": 3, "share_own_metrics": name in willing})
        for name in "abcde"
    }
    keys = {name: X25519PrivateKey.generate() for name in policies}
    cards = {
        name: policy.card(("x", "y"), mask_key=keys[name].public_key().public_bytes_raw().hex())
        for name, policy in policies.items()
    }
    agreement = Agreement(study=study, sites=cards, nonce="1")
    gates = [
        Gate(
            Site(name, study, own),
            agreement,
            policy=policies[name],
            mask_key=keys[name],
            store=SiteStore(),
        )
        for name, own in split_into_sites(cohort).items()
    ]
    found = federate(gates, train).assessment.sites
    assert {name: own["patients"] for name, own in found.items()} == {
        name: sizes["abcde".index(name)] for name in shown
    }


@pytest.mark.parametrize(("factor", "shift"), [(1000, 5), (0.01, 5), (100, 0), (1, 30)])
def test_a_site_with_other_units_is_warned(factor, shift):
    study, cohort = make_study(), make_cohort(400, absent=0)
    odd = (np.array(cohort.sites) == "site0")[:, None]
    usual = 0 if factor == 1 else shift
    cohort = with_features(cohort, "x", lambda x: np.where(odd, (x + shift) * factor, x + usual))
    model = run(study, cohort).model
    (warning,) = mismatches(model, split_into_sites(cohort)["site0"], {"x": 400, "y": 400})
    assert warning.startswith("x: ") and "another scale" in warning


def test_any_site_name_gets_a_safe_folder_of_its_own():
    names = file_names(
        ["../up", "UP", "up-2", "<script>", "", "..", "Charité", "é" * 300], otherwise="site"
    )
    assert names[:7] == ["up", "up-2", "up-2-2", "script", "site", "site-2", "charité"]
    assert len(names[7].encode()) < 255
