import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

from mmsub._util.errors import MmsubError
from mmsub.slides.encoding import TextureEncoder
from mmsub.slides.prepare import prepare_slides
from mmsub.study import load_study
from mmsub_simulation.synthetic.slides import write_slide

PATTERN = {"patient_ids": {"pattern": "^([^_]+)"}}


def sources(folder, modalities=("image", "graph"), **more):
    section = {"slides": str(folder / "slides"), "cache": str(folder / "cache"), **more}
    return dict.fromkeys(modalities, section)


def damage_tiles(path, level, tiles):
    with tifffile.TiffFile(path) as tiff:
        offsets = np.array(tiff.pages[level].dataoffsets)[tiles]
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset)
            file.write(bytes(300))


@pytest.fixture(scope="module")
def batch(tmp_path_factory, study, slide):
    """Good and troubled slides, prepared together."""
    folder = tmp_path_factory.mktemp("batch")
    slides, rgb = folder / "slides", tifffile.imread(slide[0])
    write_slide(slides / "at40x.tiff", 1, seed=0, microns_per_pixel=0.25)
    for name in ("at20x", "two_1", "two_2", "torn", "ruined", "TCGA-AA-0001-11A"):
        shutil.copy(slide[0], slides / f"{name}.tiff")
    write_slide(slides / "other.tiff", 2, seed=0)
    damage_tiles(slides / "torn.tiff", 0, [4])
    damage_tiles(slides / "ruined.tiff", 0, slice(None))
    (slides / "cut.tiff").write_bytes(slide[0].read_bytes()[:60_000])
    (slides / "empty.svs").touch()
    (slides / "gone.svs").symlink_to(folder / "nowhere")
    Image.fromarray(rgb[::8, ::8]).save(slides / "at20x.jpg")
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    for name, pixels, options in [
        ("untiled", rgb, scale),
        ("pale", (243 - (243.0 - rgb) / 8).astype(np.uint8), scale),
        ("glass", np.full_like(rgb, 243), scale),
        ("grey", rgb[..., 0], scale),
        ("unscaled", rgb, {}),
        ("printed", rgb, {"resolution": (72, 72), "resolutionunit": "INCH"}),
        ("coarse", rgb[::8, ::8], {**scale, "resolution": (2500, 2500)}),
    ]:
        tifffile.imwrite(slides / f"{name}.tif", pixels, **options)
    table = prepare_slides(study, {"modalities": sources(folder), **PATTERN})
    return folder, table.set_index("slide")


@pytest.fixture
def one_slide(tmp_path, slide):
    (tmp_path / "slides").mkdir()
    return Path(shutil.copy(slide[0], tmp_path / "slides" / "p1.tiff"))


@pytest.mark.parametrize(
    ("name", "status", "detail"),
    [
        ("untiled.tif", "prepared", "patches|nuclei"),
        ("torn.tiff", "prepared", "damaged and were left out"),
        ("ruined.tiff", "failed", "damaged"),
        ("cut.tiff", "failed", "cut short"),
        ("empty.svs", "failed", "cannot be opened"),
        ("gone.svs", "failed", "cannot be opened"),
        ("pale.tif", "failed", "too pale"),
        ("glass.tif", "failed", "shows no tissue"),
        ("grey.tif", "failed", "not 8-bit colour"),
        ("unscaled.tif", "failed", "does not give its µm/px"),
        ("printed.tif", "failed", "352.8 µm/px"),
        ("coarse.tif", "failed", "too coarse"),
        ("TCGA-AA-0001-11A.tiff", "left out", "primary tumour"),
    ],
)
def test_each_trouble_gets_its_reason(batch, name, status, detail):
    rows = batch[1].loc[name]
    assert rows.status.tolist() == [status] * 2, rows.detail.tolist()
    assert rows.detail.str.contains(detail).all(), rows.detail.tolist()


def test_good_slides_get_a_thumbnail_and_previews_are_not_slides(batch):
    assert "at20x.jpg" not in batch[1].index
    for path in batch[1].loc["at20x.tiff"].thumbnail:
        red, green, blue = np.asarray(Image.open(path)).astype(int).transpose(2, 0, 1)
        assert (blue > red + 100).sum() > 1000
        assert (green > red + 40).sum() > 1000


def test_20x_and_40x_give_alike_features(batch, read):
    cohort = read(sources(batch[0]), **PATTERN)
    assert "too pale" in cohort.reasons["PALE"]["graph"]
    for inputs in cohort.inputs.values():
        of = dict(zip(inputs.patients, inputs.features[:, :24], strict=True))
        np.testing.assert_allclose(of["UNTILED"], of["AT20X"], atol=0.03)
        apart = [np.abs(of[name] - of["AT20X"]).mean() for name in ("AT40X", "OTHER")]
        assert apart[0] < apart[1] / 3


def test_a_patient_has_50_patches_over_all_slides(batch, read):
    inputs = read(sources(batch[0], ["image"]), **PATTERN).inputs["image"]
    row = inputs.patients.index("TWO")
    bag = inputs.details[row]
    assert bag.counts == (25, 25)
    np.testing.assert_allclose(inputs.features[row], bag.features().mean(axis=0), rtol=1e-5)
    pixels = bag.pixels(TextureEncoder(), np.array([40, 3]))
    np.testing.assert_array_equal(TextureEncoder()(pixels), bag.features()[[40, 3]])


def test_the_densest_patches_lie_in_the_planted_region(batch, read, slide):
    inputs = read(sources(batch[0], ["graph"]), **PATTERN).inputs["graph"]
    graphs = inputs.details[inputs.patients.index("AT20X")]
    (graph,) = graphs.load()
    boxes = graph.patch_boxes[np.argsort(graph.patch_features[:, :3].sum(axis=1))[-8:]]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / graph.microns_per_pixel
    assert ((centres > slide[1][:2]) & (centres < slide[1][2:])).all()
    picture, downsample = graphs.slides[0].picture()
    assert picture.shape[1] * downsample == pytest.approx(1280, abs=2)


def test_the_cache_alone_is_enough_and_its_layout_holds_no_path(batch, read):
    whole = read(sources(batch[0]), **PATTERN)
    alone = read(sources(batch[0], slides=None), **PATTERN)
    for name, inputs in alone.inputs.items():
        np.testing.assert_array_equal(inputs.features, whole.inputs[name].features)
        assert "/" not in inputs.layout


def test_only_what_changed_is_done_again(tmp_path, study, one_slide, read):
    def status(study=study, **more):
        data = {"modalities": sources(tmp_path, ["image"], **more)}
        return prepare_slides(study, data).status.item()

    def assert_unprepared(study=study, **more):
        with pytest.raises(MmsubError, match="Run `mmsub slides"):
            read(sources(tmp_path, ["image"], **more), study)

    assert_unprepared()
    assert status() == "prepared"
    one_slide.touch()
    assert status(microns_per_pixel=0.25) == "cached"
    assert status(load_study(study, {"modalities.image.optional": True})) == "cached"
    assert_unprepared(load_study(study, {"modalities.image.patch_microns": 100}))
    assert_unprepared(microns_per_pixel={"p1": 0.25})
    write_slide(one_slide, 0, seed=5)
    assert_unprepared()
    assert status() == "prepared"
    next(tmp_path.glob("cache/*/p1.h5")).write_bytes(b"cut")
    assert_unprepared()


@pytest.mark.parametrize(
    ("scale", "message"), [(40, "40x scan has about 0.25"), ({"p2": 0.5}, "Unknown slide 'p2'")]
)
def test_a_wrong_scale_in_the_data_file_is_named(tmp_path, study, one_slide, scale, message):
    with pytest.raises(MmsubError, match=message):
        prepare_slides(study, {"modalities": sources(tmp_path, microns_per_pixel=scale)})


def start_command(folder, study, slides):
    for number in range(slides):
        write_slide(folder / "slides" / f"p{number}.tiff", number, seed=0)
    (folder / "study.yaml").write_text(study.model_dump_json())
    (folder / "data.yaml").write_text(json.dumps({"modalities": {"graph": {"slides": "slides"}}}))
    mmsub = Path(sys.executable).with_name("mmsub")
    command = [
        mmsub,
        "slides",
        folder / "study.yaml",
        "--data",
        folder / "data.yaml",
        "--workers=1",
    ]
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while not any(folder.glob("slide_cache/*/p1.jpg")):
        assert process.poll() is None
        time.sleep(0.01)
    return process


def test_a_killed_run_resumes_and_leaves_no_worker(tmp_path, study, read):
    process = start_command(tmp_path, study, slides=6)
    with pytest.raises(MmsubError, match="Another `mmsub slides`"):
        process.suspend()
        prepare_slides(study, tmp_path / "data.yaml")
    process.kill()
    # The output ends only when every worker has let go of it.
    process.communicate(timeout=60)
    with pytest.raises(MmsubError, match="Run `mmsub slides"):
        read({"graph": {"cache": tmp_path / "slide_cache"}})
    statuses = prepare_slides(study, tmp_path / "data.yaml", workers=1).status
    assert (statuses.iloc[0], statuses.iloc[-1]) == ("cached", "prepared")


def test_a_crashed_worker_costs_one_slide(tmp_path, study):
    process = start_command(tmp_path, study, slides=6)
    max(process.children(), key=lambda child: child.memory_info().rss).kill()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    assert "5 prepared, 1 failed" in output and "worker died" in output


def test_a_dask_cluster_gives_the_same_files(tmp_path, study, one_slide, batch, read):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        prepare_slides(
            study, {"modalities": sources(tmp_path)}, scheduler=cluster.scheduler_address
        )
    local = read(sources(batch[0]), **PATTERN).inputs
    for name, inputs in read(sources(tmp_path)).inputs.items():
        np.testing.assert_array_equal(inputs.features[0], local[name].features[0])


def test_the_real_slides(tmp_path, shared_data):
    study = {
        "classes": ["a", "b"],
        "modalities": {"image": {"encoder": "colour_texture"}, "graph": {}},
    }
    scales = {"tcga-cr-7395-01a-01-ts1": 2, "no-tissue-red-pen": 0.5, "no-tissue-green-pen": 0.5}
    data = sources(tmp_path, slides=shared_data / "slides", microns_per_pixel=scales)
    detail = prepare_slides(study, {"modalities": data}).set_index(["slide", "modality"]).detail
    assert detail["CMU-1-Small-Region.svs", "image"].endswith(" patches.")
    assert "nodes" in detail["CMU-1-Small-Region.svs", "graph"]
    assert "50 patches" in detail["tcga-cr-7395-01a-01-ts1.svs", "image"]
    assert "too coarse" in detail["tcga-cr-7395-01a-01-ts1.svs", "graph"]
    assert detail["openslide_boxes.tiff"].str.contains("352.8").all()
    for colour in ("red", "green"):
        assert detail[f"no-tissue-{colour}-pen.png"].str.contains("pen ink").all()
