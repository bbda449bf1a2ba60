"""Models and caches from before colour profiles were applied."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from mmsub import MmsubError, load_model, load_study, predict
from tests.slides.scanner_files import with_profile, write_tiff

RELEASED = Path(__file__).parents[1] / "released" / "files"


@pytest.fixture
def first(study):
    return load_study(study, {"modalities.image.preparation": 1})


@pytest.fixture
def two_slides(folder, tissue):
    """The same stored pixels, with a profile and without."""
    pixels, profile = with_profile(tissue[..., [1, 0, 2]])
    write_tiff(folder / "plain.tif", pixels)
    write_tiff(folder / "profiled.tif", pixels, iccprofile=profile)
    return {"slides": folder, "cache": folder.parent / "cache"}


def test_a_released_model_gets_the_features_that_it_was_trained_on(folder, prepare):
    rgb = tifffile.imread(RELEASED / "patients/slides/P2000.tiff")
    write_tiff(folder / "plain.tif", rgb)
    write_tiff(folder / "profiled.tif", rgb, iccprofile=with_profile(rgb)[1])
    model = load_model(RELEASED / "models/attention")
    model.save(folder.parent / "copy")
    model = load_model(folder.parent / "copy")
    assert prepare(model.study).status.tolist() == ["prepared"] * 2
    table = predict(model, {"modalities": {"image": {"cache": folder.parent / "cache"}}})
    np.testing.assert_array_equal(*table.filter(like="p_").to_numpy(float))


def test_only_slides_that_now_read_differently_are_prepared_again(two_slides, first, prepare, read):
    before = prepare(first)
    np.testing.assert_array_equal(*before.features)
    after = prepare(accept=["profiled"])
    assert after.status.tolist() == ["cached", "prepared"]
    assert after.thumbnail["plain.tif"] == before.thumbnail["plain.tif"]
    assert prepare(first).status.tolist() == ["cached", "cached"]

    cache = {"image": {"cache": two_slides["cache"]}}
    new, old = (read(cache, *study).inputs["image"] for study in ((), (first,)))
    np.testing.assert_array_equal(new.features[0], old.features[0])
    assert abs(new.features[1] - old.features[1]).max() > 0.1
    assert "preparation" in new.layout and "preparation" not in old.layout

    shutil.rmtree(Path(before.report.iloc[0]).parent)
    with pytest.raises(MmsubError, match="Run `mmsub slides"):
        read(cache)


def test_an_earlier_cache_opens_as_what_it_is(two_slides, first, prepare, read, caplog):
    prepare(first)
    found, expected = (read({"image": two_slides}, *study) for study in ((), (first,)))
    assert found.inputs["image"].layout == expected.inputs["image"].layout
    assert "Run `mmsub slides` once" in caplog.text
