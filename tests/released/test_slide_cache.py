"""The release's cache of patch features and graphs, which takes hours a slide to make again."""

import shutil

import pandas as pd
import pytest

import mmsub


def contents(cache):
    paths = (path for path in cache.glob("*/*") if path.suffix in (".h5", ".jpg"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize(
    ("modality", "needs"), [("image", ()), ("graph", ()), ("encoded", ("torch", "timm"))]
)
def test_cached_slides_are_not_prepared_again(modality, needs, released):
    for module in ("cv2", "openslide", *needs):
        pytest.importorskip(module)
    folder = released("patients")
    source = {"slides": str(folder / "slides"), "cache": str(folder / "slide_cache")}
    if modality == "encoded":
        source["weights"] = str(folder / "encoder")
    before = contents(folder / "slide_cache")
    results = mmsub.prepare_slides(
        folder / "study.yaml", {"modalities": {modality: source}}, workers=1
    )
    expected = pd.read_csv(folder / "prepared.csv").query("modality == @modality")
    assert results.status.tolist() == ["cached", "cached"]
    assert results.detail.tolist() == expected.detail.tolist()
    assert contents(folder / "slide_cache") == before


def test_a_cache_predicts_without_its_slides(released, assert_predicts):
    pytest.importorskip("h5py")
    folder, run = released("patients"), released("models/slide_linear")
    shutil.rmtree(folder / "slides")
    sources = {name: {"cache": str(folder / "slide_cache")} for name in ("image", "graph")}
    assert_predicts(mmsub.predict(run, {"modalities": sources}), run / "predictions.csv", 1e-7)
