import shlex
import threading

import numpy as np
import pytest
import tifffile
import torch
from skimage.measure import regionprops
from typer.testing import CliRunner

from benchmarks._slides import monuseg_tiles
from benchmarks.nuclei import compare_hovernet, detection_f1, score_watershed, seed_weights
from mmsub._util.errors import MmsubError
from mmsub.cli import build_app
from mmsub.slides.graphing import Graphing
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.nuclei import WatershedDetector, measure_nuclei
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide
from mmsub.slides.settings import GraphSettings
from mmsub.slides.tiles import Tiles, resumed
from mmsub_simulation.synthetic.slides import write_slide


@pytest.fixture(scope="module")
def tissue(tmp_path_factory):
    """The planted region at 0.25 µm/px."""
    path = tmp_path_factory.mktemp("fine") / "fine.tiff"
    left, top, right, bottom = write_slide(path, 1, seed=0, microns_per_pixel=0.25)
    return tifffile.imread(path)[top:bottom, left:right].copy()


@pytest.fixture(scope="module")
def models():
    return pytest.importorskip("mmsub.slides.tiatoolbox_models", reason="needs tiatoolbox")


@pytest.fixture(scope="module")
def weights(tmp_path_factory, tissue, models):
    folder = tmp_path_factory.mktemp("weights")
    seed_weights("hovernet", folder, tissue[:256, :256])
    # In the form that tiatoolbox publishes, converted with the command that the error gives.
    unet = seed_weights("bcss", tmp_path_factory.mktemp("unused"), tissue[:256, :256])
    torch.save(unet.state_dict(), folder / "fcn_resnet50_unet-bcss.pth")
    with pytest.raises(MmsubError, match="is a pickle") as refusal:
        models.BcssSegmenter(folder, "cpu")
    _, *conversion = shlex.split(str(refusal.value).splitlines()[-1])
    assert CliRunner().invoke(build_app(), conversion).exit_code == 0
    return folder


@pytest.fixture
def float32(monkeypatch, models):
    monkeypatch.setattr(models, "quickest_type", lambda device: torch.float32)


def graph_of(path, folder, graphing):
    with Slide(path, fallback=0.25) as slide:
        overview = Overview(slide, graphing.settings)
        graphing.write(overview, folder / "graph.h5", digest="", threads=2, scratch=folder / "part")
    return SlideGraph.load(folder / "graph.h5")


def test_measures_are_scikit_images():
    y, x = np.mgrid[:80, :80]
    instances = 3 * ((x - 20) ** 2 + (y - 15) ** 2 < 90)
    instances[(x + y - 100) ** 2 / 9 + (x - y) ** 2 < 99] = 7
    types = np.where(instances == 7, 4, 0) + (x == 50)
    found = measure_nuclei(instances, np.full((80, 80, 3), 99, np.uint8), 0.5, types)
    assert found[:, 2].tolist() == [-1, 3]
    for row, region in zip(found, regionprops(instances), strict=True):
        np.testing.assert_allclose(row[1::-1], (np.array(region.centroid) + 0.5) / 2)
        assert row[3] == region.area / 4
        assert row[4] == pytest.approx(region.axis_major_length / region.axis_minor_length, 0.01)


def test_the_watershed_finds_monusegs_nuclei(shared_data):
    assert score_watershed(monuseg_tiles(shared_data))["watershed_f1"] >= 0.78


def test_detection_f1():
    assert detection_f1(np.array([[0, 0], [5, 0], [99, 0]]), np.array([[0, 11]])) == 0.5


def test_tiles_neither_lose_nor_repeat_nuclei(tmp_path, slide):
    rgb = tifffile.imread(slide[0])
    whole = WatershedDetector().nuclei(np.ones(rgb.shape[:2], bool), rgb)
    graphing = Graphing(GraphSettings(), None, "cpu")
    graphing.detector.core = 256
    counted = graph_of(slide[0], tmp_path, graphing).patch_features[:, :3].sum()
    assert counted == pytest.approx(len(whole), rel=0.01)


def test_hovernet_gives_tiatoolboxs_outputs(tissue, weights):
    compared = compare_hovernet(tissue[300:, 300:], weights, windows=1)
    assert compared["offset_error"] < 1e-3
    assert min(compared["nucleus_pixels_agree"], compared["types_agree"]) > 0.999
    assert compared["nuclei"][0] > 3
    assert compared["nuclei_f1"] == 1


def test_bcss_gives_the_engines_outputs(tissue, weights, float32, models):
    from tiatoolbox.models.engine.semantic_segmentor import SemanticSegmentor

    rgb = tissue[:256, 256:512]
    engine = SemanticSegmentor(models.trained_network("bcss", weights), verbose=False)
    expected = engine.run(
        rgb[None],
        patch_mode=True,
        return_probabilities=True,
        patch_input_shape=(256, 256),
        input_resolutions=[{"units": "baseline", "resolution": 1.0}],
    )["probabilities"][0]
    found = models.BcssSegmenter(weights, "cpu").probabilities(rgb)[:, 64:-64, 64:-64]
    assert found.std(axis=(1, 2)).min() > 0.005
    np.testing.assert_allclose(found.transpose(1, 2, 0), expected, atol=1e-3)


def test_the_clean_up_is_the_papers(models):
    mask = np.zeros((500, 500), bool)
    mask[:99, :100] = mask[200:, 200:] = True
    mask[250:281, 250:282] = mask[350:385, 350:385] = mask[440, 200:400] = False
    cleaned = models.clean_up(mask)
    assert not cleaned[:150].any()
    assert cleaned[265, 265] and cleaned[440, 300] and not cleaned[365, 365]


def test_both_networks_turn_a_slide_into_a_graph(tmp_path, tissue, weights, monkeypatch):
    tifffile.imwrite(tmp_path / "crop.tif", tissue[:200, :200])
    # Seeded weights find few nuclei.
    monkeypatch.setattr("mmsub.slides.graphing._FEWEST_NUCLEI", 1)
    settings = GraphSettings(tissue="bcss", detector="hovernet")
    graphing = Graphing(settings, weights, "cpu")
    graphing.segmenter.core, graphing.segmenter.margin = 256, 64
    graphing.detector.core = 2 * 164 - 48
    graph = graph_of(tmp_path / "crop.tif", tmp_path, graphing)
    assert graph.features.shape == (1, len(settings.node_feature_names()))
    assert graph.patch_features[:, :5].sum() > 0


def test_damaged_weights_are_refused(tmp_path, models):
    (tmp_path / "fcn_resnet50_unet-bcss.safetensors").write_bytes(b"cut off")
    with pytest.raises(MmsubError, match="does not hold just"):
        models.BcssSegmenter(tmp_path, "cpu")


def test_a_tile_is_finished_while_the_network_sees_the_next(tmp_path, slide):
    seen, second_is_seen = [], threading.Event()

    def network(corner, rgb):
        seen.append(corner)
        if len(seen) == 2:
            second_is_seen.set()
        return corner

    def finish(corner, rgb, output):
        assert second_is_seen.wait(30)
        return output

    with Slide(slide[0]) as opened:
        tiles = Tiles(Overview(opened, GraphSettings()), WatershedDetector())
        results = list(tiles.run(finish, tmp_path, 1, network))
    np.testing.assert_array_equal(results, [(corner, corner) for corner in seen])


def test_work_resumes_after_a_half_written_tile(tmp_path):
    asked = []

    def work(items):
        asked.append(list(items))
        return ((np.full(2, item), np.ones(2)) for item in items)

    path = tmp_path / "tiles"
    list(resumed(path, [1, 2, 3], work, ""))
    path.write_bytes(path.read_bytes()[:-5])
    assert [tile[0] for tile, _ in resumed(path, [1, 2, 3], work, "")] == [1, 2, 3]
    assert len(list(resumed(path, [1, 2, 3], work, ""))) == 3
    assert asked == [[1, 2, 3], [3], []]
