import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from benchmarks._slides import write_large_slide
from mmsub._util.errors import MmsubError
from mmsub.slides.choosing import PatchChoice, richest_first, tissue_share
from mmsub.slides.encoding import PatchEncoding, TextureEncoder
from mmsub.slides.feature_files import load_boxes, load_features
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide, UnreadableRegion
from mmsub.slides.settings import PatchSettings
from mmsub.study import load_study
from tests.slides.scanner_files import write_tiff

SMALL = PatchSettings(patch_microns=64)


def test_the_share_is_the_papers_test(slide):
    rgb = tifffile.imread(slide[0], key=1)[:128, :128]
    saturation = 255 * np.ptp(rgb, axis=2).astype(float) / rgb.max(axis=2)
    expected = (ndimage.median_filter(saturation.round(), 7, mode="nearest") > 20).mean()
    assert 0.3 < expected < 0.9
    assert tissue_share(rgb, 20) == pytest.approx(expected, abs=0.002)


def test_ties_are_spread_over_the_tissue():
    cells = np.argwhere(np.ones((40, 40)))
    order = list(richest_first(cells, np.where(cells[:, 1] < 30, 1.0, 0.5)))
    assert sorted(order) == list(range(1600))
    assert (cells[order[:1200], 1] < 30).all()
    assert np.histogram2d(*cells[order[:50]].T, bins=3)[0].min() >= 3


@pytest.mark.parametrize("colour", [(40, 170, 140), (30, 60, 190), (215, 25, 45), (25, 25, 25)])
def test_no_patch_is_taken_from_under_ink(tmp_path, slide, colour):
    rgb = tifffile.imread(slide[0])
    rgb[:, 512:768] = colour
    Image.fromarray(rgb).save(tmp_path / "inked.png", compress_level=1)
    with Slide(tmp_path / "inked.png", 0.5) as inked:
        cells, _ = PatchChoice(Overview(inked, SMALL)).richest(80)
    assert len(cells) > 40
    assert not np.isin(cells[:, 1], (4, 5)).any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "rowsperstrip": 100},
        {"compression": "zlib", "rowsperstrip": 1024},
        {"planarconfig": "separate"},
        {"tile": (128, 128)},
    ],
)
def test_every_layout_of_tiff_gives_the_same_pixels(tmp_path, slide, options):
    rgb = tifffile.imread(slide[0])
    stored = rgb.transpose(2, 0, 1) if "planarconfig" in options else rgb
    scale = {"resolution": (50_800, 50_800), "resolutionunit": "INCH"}
    tifffile.imwrite(tmp_path / "flat.tif", stored, photometric="rgb", **scale, **options)
    with Slide(tmp_path / "flat.tif") as flat:
        assert flat.microns_per_pixel == pytest.approx(0.5)
        region = flat.read(-10, 500, (700, 600), 1)
    np.testing.assert_array_equal(region[:524, 10:], rgb[500:, :690])
    assert (region[524:] == 255).all() and (region[:, :10] == 255).all()


def test_transparent_regions_are_white(tmp_path):
    pixels = np.uint8([[(0, 0, 0, 0), (55, 55, 55, 128), (9, 9, 9, 255)]])
    Image.fromarray(pixels).save(tmp_path / "clear.png")
    with Slide(tmp_path / "clear.png", 0.5) as clear:
        assert clear.read(0, 0, (3, 1), 1)[0, :, 0].tolist() == [255, 155, 9]


def test_an_absurd_scale_is_refused(tmp_path):
    Image.new("RGB", (20_000, 1)).save(tmp_path / "long.png")
    with pytest.raises(MmsubError, match="160 mm long"):
        Slide(tmp_path / "long.png", 8)


def test_screening_finds_patches_as_rich_as_reading_them_all(tmp_path, shared_data):
    write_large_slide(tmp_path / "large.tiff", shared_data, area=0.16, breast=False)
    with Slide(tmp_path / "large.tiff") as large:
        _, shares = PatchChoice(Overview(large, PatchSettings(), threads=2), threads=2).richest(20)
    level = tifffile.imread(tmp_path / "large.tiff", key=1)
    patches = level.reshape(-1, 128, level.shape[1] // 128, 128, 3).swapaxes(1, 2)
    exact = np.sort([tissue_share(patch.copy(), 20) for row in patches for patch in row])[-20:]
    assert shares.mean() == pytest.approx(exact.mean(), abs=0.005)


@pytest.mark.parametrize("scale", [0.5, 2])
def test_real_ink_is_not_tissue(shared_data, scale):
    for path in (shared_data / "slides").glob("no-tissue-*-pen.png"):
        with Slide(path, scale) as inked:
            overview = Overview(inked, PatchSettings())
            assert not len(PatchChoice(overview).richest(50)[0])
        assert "pen ink" in str(overview.no_tissue())


def test_real_tissue_is_not_ink(shared_data):
    with openslide.OpenSlide(shared_data / "slides" / "tcga-cr-7395-01a-01-ts1.svs") as section:
        rgb = np.asarray(section.read_region((1000, 1200), 0, (1024, 1024)).convert("RGB"))
    assert tissue_share(rgb, 20) > 0.95


def test_all_tissue_can_be_encoded(folder, tissue, study, prepare, read, monkeypatch):
    monkeypatch.setattr("mmsub.slides.encoding._VALUES_PER_CHUNK", 24 * 7)
    rgb = np.tile(tissue, (4, 5, 1))
    write_tiff(folder / "P1.tif", np.pad(rgb, ((0, 256), (0, 0), (0, 0)), constant_values=243))
    every = load_study(study, {"modalities.image.patches_per_patient": "all"})
    row = prepare(every).loc["P1.tif"]
    assert len({*map(tuple, row.coords)}) == 80
    patches = [rgb[y : y + 128, x : x + 128].copy() for x, y in row.coords]
    np.testing.assert_array_equal(row.features, TextureEncoder()(patches))
    inputs = read({"image": {"cache": folder.parent / "cache"}}, every).inputs["image"]
    assert len(inputs.details[0]) == 80
    assert PatchSettings(patches_per_patient=20_000).patches_per_patient == 20_000


@pytest.mark.parametrize("wanted", [6, "all"])
def test_a_damaged_patch_gives_way_to_the_next(tmp_path, tissue, wanted, monkeypatch):
    rgb = np.tile(tissue, (2, 2, 1))
    write_tiff(tmp_path / "P1.tif", rgb)
    settings = PatchSettings(encoder="colour_texture", patch_microns=64, patches_per_patient=wanted)
    read_patch, seen = Slide.read_patch, []

    def damaged_at_the_corner(slide, box, *arguments):
        seen.append(tuple(box))
        if not box[:2].any():
            raise UnreadableRegion("damaged")
        return read_patch(slide, box, *arguments)

    monkeypatch.setattr(Slide, "read_patch", damaged_at_the_corner)
    with Slide(tmp_path / "P1.tif") as slide:
        overview = Overview(slide, settings)
        PatchEncoding(settings, None, "cpu").write(
            overview, tmp_path / "P1.h5", digest="", threads=3
        )
    corners = load_boxes(tmp_path / "P1.h5")[:, :2].astype(int)
    assert overview.damaged.sum() == 1 and len(seen) == len(set(seen))
    assert len(corners) == (15 if wanted == "all" else 6) and corners.any(axis=1).all()
    patches = [rgb[y : y + 128, x : x + 128].copy() for x, y in corners]
    np.testing.assert_array_equal(load_features(tmp_path / "P1.h5"), TextureEncoder()(patches))
