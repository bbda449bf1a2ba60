"""The small cases in the public data's `faults/`, with the results that each one states."""

import json
import shutil
import struct

import numpy as np
import pytest
import yaml

from mmsub import explain, load_study, prepare_slides
from mmsub_simulation import simulate

# For each slide: its patches and mean haematoxylin, or words of its refusal.
ONE, FOUR = (1, 1.19), (4, 1.21)
EXPECTED = {
    "aperio-tag-scale": {"P1.svs": ONE},
    "bigtiff-suffix": {"P1.btf": ONE, "P2.tif": ONE},
    "blurred": {"P1.tif": "out of focus", "P2.tif": "out of focus"},
    "czi": {"P1.czi": ONE},
    "dicom-folder": {"P1": FOUR, "P2.tif": FOUR},
    "encoder-pickle": {"P1.tif": (1, 1)},
    "fluorescence": {"P1.tif": "dark-field or fluorescence image, not H&E"},
    "icc-profile": {"P1.tif": ONE, "P2.tif": ONE},
    "ihc": {"P1.tif": "stain is not H&E"},
    "imagej-scale": {"P1.tif": ONE},
    "jpeg2000-tiles": {"P1.tif": ONE, "P2.tif": ONE},
    "ome-scale": {"P1.ome.tif": FOUR, "P2.ome.tif": "0.5 µm/px in its OME-XML and 1 µm/px"},
    "thumbnail-first": {"P1.tif": FOUR},
    "tiles-not-rgb": {"P1.ome.tif": ONE, "P2.tif": "greyscale", "P3.tif": "not 8-bit colour"},
    "tinted-glass": {"P1.tif": (4, None), "P2.tif": "no tissue"},
    "vms-parts": {"P1.vms": (8, None)},
    "z-stack": {"P1.ome.tif": FOUR},
    "zstd-webp-tiles": {"P1.tif": ONE, "P2.tif": ONE},
}


@pytest.mark.parametrize("case", EXPECTED)
def test_a_case_gives_its_stated_result(case, shared_data, prepare):
    folder = shared_data / "faults" / f"slide-{case}"
    data = yaml.safe_load((folder / "data.yaml").read_bytes())
    source = data.pop("modalities")["image"]
    source |= {key: folder / source[key] for key in ("slides", "weights") if key in source}
    encoder = "tiny" if "weights" in source else "colour_texture"
    overrides = {"modalities.image.encoder": encoder, "modalities.image.patch_microns": 64}
    table = prepare(load_study("tcga_brca", overrides), data, **source)
    assert table.index.tolist() == list(EXPECTED[case])
    for row, expected in zip(table.itertuples(), EXPECTED[case].values(), strict=True):
        if isinstance(expected, str):
            assert row.status == "failed" and expected in row.detail
            continue
        assert row.detail.startswith(f"{expected[0]} patches.")
        if expected[1]:
            assert row.features[:, 0].mean() == pytest.approx(expected[1], abs=0.01)
        if case in ("thumbnail-first", "tinted-glass"):
            assert set(row.coords.ravel()) == {128, 256}
        if case == "icc-profile":
            assert row.features[0, 12] == pytest.approx(0.41, abs=0.01)


def test_a_czi_that_cannot_be_decoded_is_not_called_damaged(shared_data, folder, prepare):
    content = bytearray((shared_data / "faults/slide-czi/slides/P1.czi").read_bytes())
    # Each entry of the directory states its compression, and 4 is JPEG XR.
    for segment in (b"ZISRAWSUBBLOCK", b"ZISRAWDIRECTORY"):
        struct.pack_into("<i", content, content.index(b"DV", content.index(segment)) + 18, 4)
    (folder / "P1.czi").write_bytes(content)
    detail = prepare().detail.item()
    assert "cannot decode" in detail and "JPEG XR" in detail and "damaged" not in detail


def test_a_leica_slides_overlay_lies_on_its_image(shared_data, tmp_path, in_this_process):
    folder = shutil.copytree(shared_data / "faults/slide-qupath-bounds", tmp_path / "case")
    folder.chmod(0o700)
    study, data = folder / "study.yaml", folder / "data.yaml"
    assert (prepare_slides(study, data).status == "prepared").all()
    simulate(study, data, tmp_path / "run")
    explain(tmp_path / "run" / "model", data, out=tmp_path / "why", patients=["P1", "P2"])
    for name, side in (("P1", 128), ("P2", 64)):
        overlay = json.loads((tmp_path / f"why/heat_maps/image/{name}.geojson").read_bytes())
        rings = np.array([shape["geometry"]["coordinates"] for shape in overlay["features"]])
        assert (rings.min(axis=(0, 1, 2)) == 0).all() and (rings.max(axis=(0, 1, 2)) == side).all()
