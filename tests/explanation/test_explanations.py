import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import IntegratedGradients
from PIL import Image

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.explanation.cohort import explain
from mmsub.explanation.features import attribute, feature_tables, parts_table
from mmsub.explanation.heat_map import KEY_HEIGHT, SlideScores, heat_map
from mmsub.explanation.patients import patient_pages
from mmsub.explanation.slides import top_regions
from mmsub.learning.scaling import standardise
from mmsub.slides.prepare import prepare_slides
from mmsub_simulation.simulation import simulate
from mmsub_simulation.synthetic.slides import GRAPH_SETTINGS, IMAGE_SETTINGS, write_slide
from tests.support import make_cohort, make_study, run, with_features


def test_the_tables_add_up_to_the_logits_and_the_probabilities(demo, synthetic_files):
    _, cohort, outcome = demo
    found = explain(outcome.model, synthetic_files[1], top=3)
    fused = found.parts.groupby("patient_id").sum(numeric_only=True)
    expected = found.predictions.set_index("patient_id").filter(regex="^p_").loc[fused.index]
    assert np.allclose(softmax(fused.to_numpy()), expected)
    for name in ("cnv", "clinical"):
        own, inputs = found.attributions.query("modality == @name"), cohort.inputs[name]
        summed = own.groupby("patient_id").sum(numeric_only=True).loc[list(inputs.patients)]
        logits = outcome.model.outputs(cohort).logits[cohort.rows[name]]
        assert np.allclose(summed, logits[:, list(outcome.model.modalities).index(name)])
        assert len(own) == 5 * len(inputs)


def test_the_closed_form_is_captums_also_with_missing_values():
    cohort = make_cohort(absent=0)
    model = run(make_study(), cohort).model
    fitted = model.modalities["x"]
    gaps = np.isin(np.arange(8), (1, 4))
    inputs = with_features(cohort, "x", lambda x: np.where(gaps, np.nan, x)).inputs["x"]
    weights, precision = (torch.tensor(fitted[name]) for name in ("weights", "precision"))

    def forward(known):
        filled = -torch.linalg.solve(
            precision[gaps][:, gaps], precision[gaps][:, ~gaps] @ known.T
        ).T
        return known @ weights[:-1][~gaps] + filled @ weights[:-1][gaps] + weights[-1]

    known = torch.tensor(standardise(fitted, inputs.features)[:, ~gaps])
    found = attribute(model, "x", inputs).values
    assert not found[:, gaps].any()
    for target in range(3):
        expected = IntegratedGradients(forward).attribute(known, target=target)
        assert np.allclose(found[:, ~gaps, target], expected, atol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"modalities.x.model": {"kind": "mlp", "hidden": [16], "rounds": 8}},
        {"privacy.epsilon": 8},
        {"fusion.kind": "max_model"},
    ],
)
def test_attributions_and_parts_add_up_for_other_recipes(keys):
    cohort = make_cohort(300)
    model = run(make_study(**keys), cohort).model
    outputs = model.outputs(cohort)
    found = attribute(model, "x", cohort.inputs["x"])
    logits = outputs.logits[cohort.rows["x"], 0]
    assert np.abs(logits - found.baseline).max() > 0.3
    assert np.allclose(found.values.sum(axis=1) + found.baseline, logits, atol=0.011)
    parts = parts_table(model, outputs, pd.Series(cohort.patients))
    fused = parts.groupby("patient_id").sum(numeric_only=True).to_numpy()
    assert np.allclose(softmax(fused), model.probabilities(outputs))


def test_one_patient_is_found_however_spelt_and_nothing_is_replaced(
    demo, synthetic_files, tmp_path
):
    model, data = demo[2].model, synthetic_files[1]
    found = explain(model, data, tmp_path, patients=" demo-e001")
    assert found.parts.modality.tolist() == ["clinical", "(bias)"]
    assert "DEMO-E001" in (tmp_path / "explanation.html").read_text()
    with pytest.raises(MmsubError, match="already exists"):
        explain(model, data, tmp_path)
    with pytest.raises(MmsubError, match="no patient 'nobody'"):
        explain(model, data, patients=["nobody"])


def test_every_patient_has_a_page_with_their_values_and_reasons_for_the_call(
    demo, synthetic_files, tmp_path
):
    study, cohort, outcome = demo
    found = explain(outcome.model, synthetic_files[1], tmp_path)
    index = (tmp_path / "explanation.html").read_text()
    links = {name: tmp_path / link for link, name in re.findall(r'href="(p[^"]+)">([^<]+)', index)}
    assert list(links) == found.predictions.patient_id.tolist()
    values = found.attributions.set_index(["patient_id", "feature"]).value.to_dict()
    clinical, cnv = cohort.inputs["clinical"], cohort.inputs["cnv"]
    for patient, record in zip(clinical.patients[:40], clinical.details, strict=False):
        for field in study.modalities["clinical"].fields:
            assert values[patient, field] == record.get(field, "missing")
    stated = []
    for row in found.predictions[::4].itertuples():
        page = links[row.patient_id].read_text()
        first, second = sorted(study.classes, key=lambda name: -getattr(row, f"p_{name}"))[:2]
        leads = re.findall(r'favours">(\w+), by ([\d.]+)', page)
        leads = [float(size) * {first: 1, second: -1}[name] for name, size in leads]
        odds = getattr(row, f"p_{first}") / getattr(row, f"p_{second}")
        assert leads[0] == max(leads) >= 0 and sum(leads) == pytest.approx(np.log(odds), abs=0.03)
        for feature, word in re.findall(r">(\w+ amplified): <b>(\w+)", page):
            at = cnv.patients.index(row.patient_id), cnv.feature_names.index(feature)
            assert word == ("yes" if cnv.features[at] else "no")
            stated.append(word)
    assert "no" in stated


def test_a_network_on_genes_shows_each_genes_call(synthetic):
    study, cohort = synthetic("cnv", {"kind": "snn", "hidden": [2], "rounds": 1})
    inputs, ids = cohort.inputs["cnv"].take(np.arange(1)), np.array(["P"])
    model = run(study, replace(cohort, sites=None)).model
    table, _ = feature_tables(model, "cnv", inputs, ids, np.zeros(1, int), top=5)
    calls = dict(zip(study.modalities["cnv"].gene_symbols(), inputs.details[0], strict=True))
    assert table.value[:5].tolist() == [calls[gene] for gene in table.feature[:5]]


def test_pages_replace_nothing_but_pages(demo, synthetic_files, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(MmsubError, match="holds other things"):
        patient_pages(demo[2].model, synthetic_files[1], tmp_path, overwrite=True)


def test_the_heat_map_finds_the_planted_region(tmp_path):
    (tmp_path / "slides").mkdir()
    planted = {
        f"P{n}": write_slide(tmp_path / "slides" / f"P{n}.tiff", n % 4, n, microns_per_pixel=1)
        for n in range(32)
    }
    labels = pd.DataFrame({"patient_id": list(planted), "label": [*"abcd"] * 8})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    modalities = {"image": IMAGE_SETTINGS, "graph": GRAPH_SETTINGS}
    study = {"classes": [*"abcd"], "modalities": modalities, "privacy": {"min_patients": 3}}
    source = {"slides": tmp_path / "slides", "cache": tmp_path / "cache"}
    data = {
        "labels": {"path": tmp_path / "labels.csv", "column": "label"},
        "modalities": dict.fromkeys(modalities, source),
    }
    prepare_slides(study, data, workers=1)
    model = simulate(study, data).model
    assert "ready-made" not in model.card

    regions = explain(model, data, tmp_path / "out", patients=list(planted)[:8]).regions

    first = regions.query("region == 1")
    boxes = first[["left", "top", "right", "bottom"]].to_numpy()
    truth = np.array([planted[patient] for patient in first.patient_id])
    sides = np.minimum(boxes[:, 2:], truth[:, 2:]) - np.maximum(boxes[:, :2], truth[:, :2])
    inside = sides.clip(0).prod(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    # The planted region is a fifth of a slide.
    assert (
        len(first) == 16 and (pd.Series(inside).groupby(first.modality.values).mean() > 0.5).all()
    )
    assert first.filter(like=" nuclei").sum(axis=1).median() > 50
    features = json.loads((tmp_path / "out/heat_maps/graph/P1.geojson").read_text())["features"]
    corners = np.array(features[0]["geometry"]["coordinates"][0])
    box = first.query("modality == 'graph' and slide == 'P1'").iloc[0]
    assert corners[[0, 2, 4]].tolist() == [
        [box.left, box.top],
        [box.right, box.bottom],
        [box.left, box.top],
    ]
    assert {f["properties"]["objectType"] for f in features} == {"annotation", "detection"}
    with Image.open(tmp_path / "out/heat_maps/image/P1.jpg") as picture:
        assert picture.width / (picture.height - KEY_HEIGHT) == pytest.approx(640 / 512, abs=0.01)
        # The scale bar is 0.1 mm of a slide that is 0.64 mm wide.
        bar = np.asarray(picture.convert("L"))[53 - KEY_HEIGHT, 700:] < 60
        assert bar.sum() == pytest.approx(picture.width * 100 / 640, abs=3)
    assert "than the slide's median patch" in (tmp_path / "out/patients/p1.html").read_text()


def test_the_tissues_edge_is_neither_bright_nor_a_region():
    corners = 100.0 * np.indices((5, 5)).reshape(2, -1).T
    scores, edge = np.zeros(25), np.arange(25) < 5
    scores[edge], scores[12] = 50, 1
    boxes = np.hstack([corners, corners + 100])
    found = SlideScores(None, boxes, scores, abs(scores), edge, 1, None)
    (region,) = top_regions(found)
    assert (region["left"], region["top"]) == (200, 200)
    pixels = np.asarray(heat_map(found, [], "a")).astype(int)
    warmth = pixels[..., 0] - pixels[..., 2]
    assert warmth[500, 500] > 100 and warmth[:1000, :200].max() == 0
