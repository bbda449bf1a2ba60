import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.data.loading import read_cohort
from mmsub.study import load_study

BARCODE = "TCGA-AA-0001"


def write(path, values, name="features", coords=None, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file[name] = values
        (file if name == "feats" else file[name]).attrs.update(attributes)
        if coords is not None:
            file["coords"] = coords
            file["coords"].attrs["patch_size_level0"] = 512


def test_the_mean_is_over_all_patches_of_primary_tumours(tmp_path, read):
    write(tmp_path / f"{BARCODE}-01Z-00-DX1.AB.h5", np.float16([[0, 6]]), coords=[[10, 20]])
    write(tmp_path / "more" / f"{BARCODE}-01Z-00-DX2.h5", np.float32([[[3, 0], [3, 0]]]))
    write(tmp_path / f"{BARCODE}-06Z-00-DX1.h5", np.float32([[100, 100]]))
    (tmp_path / "._left_by_macos.h5").write_bytes(b"\0")
    inputs = read({"image": {"features": tmp_path}}).inputs["image"]
    assert inputs.patients == [BARCODE]
    assert inputs.features.tolist() == [[2, 2]]
    (bag,) = inputs.details
    assert bag.features().tolist() == [[0, 6], [3, 0], [3, 0]]
    assert bag.sources().tolist() == [0, 1, 1]
    assert bag.boxes()[0].tolist() == [10, 20, 522, 532]
    assert np.isnan(bag.boxes()[1:]).all()


def test_the_layout_names_the_encoder_and_nothing_of_the_site(tmp_path, read):
    def layout(site, name, **attributes):
        write(tmp_path / site / f"{site}.h5", np.ones((2, 3)), name, **attributes)
        return read({"image": {"features": tmp_path / site}}).inputs["image"].layout

    first = layout("a", "features", encoder="uni_v1", savetodir="/a")
    assert first == layout("b", "features", encoder=np.bytes_("uni_v1"), savetodir="/b")
    assert first != layout("c", "features", encoder="conch_v1")
    assert layout("d", "feats", tile_size_um=256.0) != layout("e", "feats", tile_size_um=128.0)


@pytest.mark.parametrize(("width", "encoder"), [(4, "uni_v1"), (3, "conch_v1")])
def test_mixed_encoders_are_refused(tmp_path, read, width, encoder):
    write(tmp_path / "p1.h5", np.ones((2, 3)), encoder="uni_v1")
    write(tmp_path / "p2.h5", np.ones((2, width)), encoder=encoder)
    with pytest.raises(MmsubError, match="mixes encoders"):
        read({"image": {"features": tmp_path}})


@pytest.mark.parametrize("attribute", ["encoder", "model_name", "Feature Extractor"])
@pytest.mark.parametrize("owner", ["/", "features"])
def test_any_record_of_the_encoder_is_believed(tmp_path, attribute, owner):
    def inputs(name, recorded, **section):
        write(tmp_path / name / "p1.h5", np.ones((2, 3)))
        with h5py.File(tmp_path / name / "p1.h5", "a") as file:
            file[owner].attrs.update({attribute: recorded} if recorded else {})
        study = load_study({"classes": ["a", "b"], "modalities": {"image": section}})
        data = {"modalities": {"image": {"features": tmp_path / name}}}
        return read_cohort(study, data, for_training=False).inputs["image"]

    uni, silent = inputs("a", "uni_v1", encoder="uni"), inputs("b", None)
    assert uni.layout not in (inputs("c", "conch_v1").layout, silent.layout)
    if (owner, attribute) != ("features", "encoder"):
        assert uni.first_layout == silent.layout
    with pytest.raises(MmsubError, match="records that 'conch_v1' made it"):
        inputs("d", "conch_v1", encoder="uni")


def test_each_bad_file_gets_its_reason(tmp_path, read):
    write(tmp_path / "good.h5", np.ones((2, 3)))
    write(tmp_path / "empty.h5", np.ones((0, 3)))
    write(tmp_path / "gaps.h5", np.full((2, 3), np.nan))
    write(tmp_path / "places.h5", np.ones((2, 2)), "coords")
    (tmp_path / "cut.h5").write_bytes((tmp_path / "good.h5").read_bytes()[:900])
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("features", (10**10, 3), "f4", chunks=(10, 3))
    cohort = read({"image": {"features": tmp_path}})
    assert cohort.inputs["image"].patients == ["GOOD"]
    expected = {"EMPTY": "no patches", "GAPS": "not finite", "PLACES": "no dataset"}
    for patient, reason in (expected | {"CUT": "cannot be read", "VAST": "limit"}).items():
        assert reason in cohort.reasons[patient]["image"]


def test_one_name_in_two_folders_is_not_taken_for_one_patient(tmp_path, read):
    for patient in ("p1", "p2"):
        write(tmp_path / patient / "HE.h5", np.ones((2, 3)))
    with pytest.raises(MmsubError, match="same name"):
        read({"image": {"features": tmp_path}})


def test_memory_does_not_grow_with_the_patches(tmp_path, read):
    with h5py.File(tmp_path / "p1.h5", "w") as file:
        file.create_dataset("features", (200_000, 256), "f4", chunks=(4096, 256), fillvalue=2)
    tracemalloc.start()
    inputs = read({"image": {"features": tmp_path}}).inputs["image"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (inputs.features == 2).all()
    assert peak < 50e6


def test_ready_features_need_no_slide_library(tmp_path):
    write(tmp_path / "p1.h5", np.ones((2, 3)))
    (tmp_path / "p1.svs").touch()
    script = """
import sys
sys.modules.update(dict.fromkeys(["openslide", "cv2", "numba", "timm", "tiatoolbox", "torch"]))
from mmsub.data.loading import read_cohort
from mmsub.slides.prepare import prepare_slides
from mmsub.study import load_study
study = load_study({"classes": ["a", "b"], "modalities": {"image": {}, "graph": {}}})
print(len(read_cohort(study, {"modalities": {"image": {"features": "."}}}, for_training=False)))
prepare_slides(study, {"modalities": {"image": {"slides": "."}}})
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "1\n"
    assert "uv pip install -e '.[slides]'" in done.stderr.splitlines()[-1]


def test_the_real_cohort(shared_data, read):
    folder = shared_data / "tcga_brca" / "slide_features"
    inputs = read({"image": {"features": folder}}).inputs["image"]
    assert inputs.features.shape == (890, 192)
    row = max(range(len(inputs)), key=lambda row: len(inputs.details[row].slides))
    patches = [
        h5py.File(path)["features"][:] for path in folder.glob(f"{inputs.patients[row]}-01*")
    ]
    np.testing.assert_allclose(inputs.features[row], np.vstack(patches).mean(axis=0, dtype=float))
