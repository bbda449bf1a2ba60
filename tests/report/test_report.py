import json
import re

import pandas as pd
import pytest
import yaml
from markupsafe import escape
from typer.testing import CliRunner

from mmsub.cli import build_app
from mmsub.report.numbers import auc, decimal, with_interval
from mmsub_simulation.evaluation import evaluate
from mmsub_simulation.simulation import simulate

SCRIPT = "<script>document.title='run'</script>"
PICTURE = "<img src=x>"


@pytest.fixture(scope="module")
def runs(synthetic_files, tmp_path_factory):
    """Reports of a study whose names are HTML, and in which only two sites hold cnv."""
    folder = tmp_path_factory.mktemp("reports")
    data = yaml.safe_load(synthetic_files[1].read_text())
    labels = pd.read_csv(synthetic_files[1].parent / data["labels"]["path"])
    labels = labels.replace({"Site A": SCRIPT, "Site D": "Site B", "Site F": "Site B"})
    labels.to_csv(folder / "labels.csv", index=False)
    data["labels"]["path"] = folder / "labels.csv"
    data["modalities"] = {
        name: {"path": synthetic_files[1].parent / data["modalities"][name]["path"]}
        for name in ("cnv", "clinical")
    }
    study = yaml.safe_load(synthetic_files[0].read_text())
    study["modalities"] = {name: study["modalities"][name] for name in data["modalities"]}
    study["name"] = PICTURE
    simulate(study, data, folder / "plain")
    simulate(study, data, folder / "private", overrides={"privacy.epsilon": 4})
    evaluate(study, data, folder / "folds", folds=2, by="site", overrides={"privacy.epsilon": 4})
    return folder


def test_a_report_says_what_its_figures_are_and_what_a_deployment_needs(runs):
    plain, private, folds = (
        (runs / name / "report.html").read_text() for name in ("plain", "private", "folds")
    )
    assert "out-of-fold" in plain and "trust_coordinator" in plain and "min_sites: 2" in plain
    assert "noisy" in private and "ε = 4" in private and "trust_coordinator" not in private
    assert "throwaway ledger" in folds
    assert all(f"<th>Site {letter}</th>" in folds for letter in "BCE")
    assert not any("DEMO-" in page for page in (plain, private, folds))
    assert PICTURE not in (runs / "plain" / "model" / "MODEL_CARD.md").read_text()


def test_an_auc_that_noise_pushed_to_one_is_not_shown_as_perfect():
    found = {"macro_auc": 0.9, "auc": {"a": 1.0, "b": 0.8}, "intervals": {"macro_auc": [0.4, 1]}}
    noisy, exact = found | {"log_loss": None}, found | {"log_loss": 0.5}
    assert [auc(noisy, "a"), auc(noisy, "b"), auc(exact, "a")] == ["too noisy", "0.800", "1.000"]
    assert with_interval(noisy, "macro_auc", decimal) == "too noisy (0.400 to 1.000)"
    assert with_interval(exact, "macro_auc", decimal) == "0.900 (0.400 to 1.000)"


def test_a_private_report_holds_nothing_exact_and_one_set_of_counts(runs):
    plain, private = ((runs / name / "report.html").read_text() for name in ("plain", "private"))
    assert "principal components" in plain and "principal components" not in private
    assert "55 times likelier with a patient" in private.partition("<h2>")[0]
    record = json.loads((runs / "private" / "run.json").read_text())
    total = sum(record["patients"].values())
    assert f"about {total}" in private and ">Patients<b>" in private
    assert not re.search(r'data-heading="Patients|% of \d', private)
    assert all(found["patients"] <= total for found in record["modalities"].values())


def test_the_card_names_no_encoder_for_ready_made_features(demo):
    card = demo[2].model.card
    assert "inception" not in card and "ready-made features" in card


def test_the_demo_has_the_option_that_its_pages_advise(runs):
    page = next(runs.glob("plain/sites/*/report.html")).read_text()
    assert (
        "--alone" in page
        and "--alone" in CliRunner().invoke(build_app(), ["demo", "--help"]).output
    )


def test_names_stay_text(runs):
    pages = [*runs.glob("*/report.html"), *runs.glob("plain/sites/script*/report.html")]
    assert len(pages) == 4
    for page in (path.read_text() for path in pages):
        assert escape(SCRIPT) in page and escape(PICTURE) in page
        assert "<script" not in page and "<img" not in page
