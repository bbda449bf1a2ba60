"""The same tissue gives the same features, or a named refusal, however its file is laid out."""

import shutil

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from mmsub.slides.encoding import TextureEncoder
from mmsub.slides.reader import Slide, UnreadableRegion
from tests.slides import scanner_files
from tests.slides.scanner_files import OME, SCALE, TILED, write_tiff

NO_SCALE = {"resolution": None, "resolutionunit": None}
APERIO = "Aperio Image Library v12\n256x256"


def write_pages(path, *pages, **options):
    with tifffile.TiffWriter(path, **options) as tiff:
        for pixels, own in pages:
            tiff.write(pixels, **own)


def z_stack(path, rgb, sharp):
    planes = [rgb if z == sharp else cv2.GaussianBlur(rgb, (0, 0), 4) for z in range(3)]
    write_tiff(path, np.stack(planes), photometric="rgb", metadata={"axes": "ZYXS"})


def profiled(path, rgb):
    pixels, profile = scanner_files.with_profile(rgb)
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path, icc_profile=profile, dpi=(50_800, 50_800))
    else:
        write_tiff(path, pixels, iccprofile=profile, description=APERIO * (path.suffix == ".svs"))


READ = {
    "tags.svs": lambda p, rgb: write_tiff(p, rgb, description=APERIO),
    "mpp.svs": lambda p, rgb: write_tiff(p, rgb, description=f"{APERIO}|MPP = 0.5", **NO_SCALE),
    "big.btf": lambda p, rgb: write_tiff(p, rgb, bigtiff=True),
    "big.TF8": lambda p, rgb: write_tiff(p, rgb, bigtiff=True),
    "unknown.scan": write_tiff,
    "zstd.tif": lambda p, rgb: write_tiff(p, rgb, compression="zstd"),
    "webp.tif": lambda p, rgb: write_tiff(p, rgb, compression="webp"),
    "jxl.tif": lambda p, rgb: write_tiff(p, rgb, compression="jpegxl"),
    "j2k.tif": lambda p, rgb: write_tiff(p, rgb, compression=34712),
    "aperio_j2k.tif": lambda p, rgb: write_tiff(p, rgb, compression=33005),
    "planar.tif": lambda p, rgb: write_tiff(
        p, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "imagej.tif": lambda p, rgb: tifffile.imwrite(
        p, rgb, imagej=True, resolution=(2, 2), metadata={"unit": "micron"}
    ),
    "xml.ome.tif": lambda p, rgb: write_tiff(p, rgb, metadata=OME, **NO_SCALE),
    "nanometres.ome.tif": lambda p, rgb: write_tiff(
        p, rgb, metadata={"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}, **NO_SCALE
    ),
    "channels.ome.tif": lambda p, rgb: write_tiff(
        p,
        rgb.transpose(2, 0, 1)[::-1],
        photometric="minisblack",
        metadata={"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}},
    ),
    "middle.ome.tif": lambda p, rgb: z_stack(p, rgb, 1),
    "last.ome.tif": lambda p, rgb: z_stack(p, rgb, 2),
    "thumbnail_first.tif": lambda p, rgb: write_pages(
        p, (rgb[::4, ::4], {"subfiletype": 1, "metadata": None}), (rgb, SCALE | TILED)
    ),
    "label_first.ome.tif": lambda p, rgb: write_pages(
        p,
        (np.zeros((300, 400, 3), np.uint8), {"metadata": {"Name": "label"}}),
        (rgb, TILED | {"metadata": OME}),
    ),
    "profile.tif": profiled,
    "profile.svs": profiled,
    "profile.png": profiled,
    "dicom": scanner_files.write_dicom,
}
REFUSED = {
    "stale.ome.tif": (
        lambda p, rgb: write_tiff(p, rgb, metadata=OME, resolution=(1e4, 1e4)),
        "0.5 µm/px in its OME-XML and 1 µm/px in its TIFF resolution",
    ),
    "grey.tif": (lambda p, rgb: write_tiff(p, rgb[..., 1]), "greyscale"),
    "grey_as_rgb.tif": (lambda p, rgb: write_tiff(p, rgb[..., [1, 1, 1]]), "greyscale"),
    "deep.tif": (lambda p, rgb: write_tiff(p, rgb * np.uint16(16)), "not 8-bit colour"),
    "stack.tif": (lambda p, rgb: write_tiff(p, np.stack([rgb] * 2)), "2 scenes or focal planes"),
    "scenes.ome.tif": (
        lambda p, rgb: write_pages(p, *((x, TILED | {"metadata": OME}) for x in (rgb, rgb[:99]))),
        "2 scenes",
    ),
    "multiplex.ome.tif": (
        lambda p, rgb: write_tiff(p, np.stack([rgb[..., 0]] * 5), metadata={"axes": "CYX"}),
        "5 channels",
    ),
    "profile.tif": (lambda p, rgb: write_tiff(p, rgb, iccprofile=b"cut off"), "colour profile"),
    "closed.isyntax": (lambda p, rgb: p.touch(), "Philips iSyntax"),
    "cut.dcm": (lambda p, rgb: p.write_bytes(bytes(128) + b"DICM"), "cut short"),
}


@pytest.mark.parametrize("name", READ)
def test_a_layout_gives_the_features_of_its_pixels(name, folder, tissue, prepare):
    READ[name](folder / name, tissue)
    row = prepare().loc[name]
    assert row.status == "prepared", row.detail
    assert sorted(row.coords.tolist()) == [[0, 0], [0, 128], [128, 0], [128, 128]]
    patches = [tissue[y : y + 128, x : x + 128].copy() for x, y in row.coords]
    np.testing.assert_allclose(row.features, TextureEncoder()(patches), atol=0.01)


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_in_doubt_is_refused_by_name(name, folder, tissue, prepare):
    write, reason = REFUSED[name]
    write(folder / name, tissue)
    (row,) = prepare(microns_per_pixel=0.5).itertuples()
    assert row.status == "failed" and reason in row.detail


def test_the_data_file_settles_two_scales(folder, tissue, prepare):
    REFUSED["stale.ome.tif"][0](folder / "P1.ome.tif", tissue)
    assert prepare(microns_per_pixel={"P1": 0.5}).detail.item() == "4 patches."


def test_a_pyramid_in_subifds_is_used(tmp_path, tissue):
    levels = [(tissue, {"subifds": 1, "metadata": OME}), (tissue[::4, ::4], {"subfiletype": 1})]
    write_pages(tmp_path / "P1.ome.tif", *((rgb, TILED | own) for rgb, own in levels))
    with Slide(tmp_path / "P1.ome.tif") as slide:
        assert slide.downsamples == (1, 4)
        np.testing.assert_array_equal(slide.read(0, 0, (256, 256), 4), tissue[::4, ::4])


def assert_reads_as_openslide(path):
    rng = np.random.default_rng(0)
    with Slide(path, 0.5) as ours, openslide.OpenSlide(path) as theirs:
        assert ours.downsamples == theirs.level_downsamples
        for level, downsample in enumerate(ours.downsamples):
            for x, y in (0, 0), (512, 256), *rng.integers(-99, ours.size, (6, 2)).tolist():
                region = np.asarray(theirs.read_region((x, y), level, (300, 300)))
                found = ours.read(x, y, (300 * downsample,) * 2, downsample)
                opaque, clear = region[..., 3] == 255, region[..., 3] == 0
                np.testing.assert_array_equal(found[opaque], region[opaque][:, :3])
                assert (found[clear] == 255).all()


def test_tiles_decoded_directly_are_openslides_to_the_bit(slide):
    assert_reads_as_openslide(slide[0])


def test_so_are_aperios_unmarked_rgb_tiles(shared_data):
    assert_reads_as_openslide(shared_data / "slides" / "CMU-1-Small-Region.svs")


def test_damage_inside_a_jpeg_tile_is_not_painted_over(tmp_path, tissue):
    write_tiff(path := tmp_path / "P1.tif", tissue, compression="jpeg")
    with tifffile.TiffFile(path) as tiff:
        middle = tiff.pages[0].dataoffsets[0] + tiff.pages[0].databytecounts[0] // 2
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9")
    with Slide(path) as slide:
        with pytest.raises(UnreadableRegion):
            slide.read(0, 0, (128, 128), 1)
        assert abs(slide.read(128, 0, (128, 128), 1) - tissue[:128, 128:].astype(int)).mean() < 4


def test_every_file_has_a_row_or_is_part_of_a_slide(folder, tissue, prepare):
    scanner_files.write_vms(folder / "P1.vms", tissue)
    scanner_files.write_dicom(folder / "P2" / "1.2.840.1" / "1.2.840.2", tissue)
    for patient in ("P3", "P4"):
        scanner_files.write_dicom(folder / "flat", tissue, stem=patient)
    write_tiff(folder / "P5.tif", tissue)
    shutil.copy(folder / "P5.tif", folder / "P5.tif.bak")
    for name in ("P5.png", "P5_thumbnail.jpg"):
        Image.fromarray(tissue).save(folder / name)
    (folder / "P6").mkdir()
    for name in ("P6.mrxs", "P6/Slidedat.ini", "flat/notes.txt", ".DS_Store"):
        (folder / name).touch()
    table = prepare(data={"patient_ids": {"pattern": r"^(P\d+)"}}, microns_per_pixel=0.5)
    assert table.status.to_dict() == {
        **dict.fromkeys(("P1.vms", "P2", "P3-0.dcm", "P4-0.dcm", "P5.tif"), "prepared"),
        "P6.mrxs": "failed",
        **dict.fromkeys(("P5.tif.bak", "flat/notes.txt", ".DS_Store"), "left out"),
    }
    assert table.detail["P1.vms"] == "8 patches."
    assert table.patient_id.dropna().tolist() == ["P1", "P2", "P3", "P4", "P5", "P6"]


def test_overlays_count_from_a_slides_bounds(folder, tissue, prepare, read):
    from mmsub.explanation.slides import SlideScores, geojson

    scanner_files.write_leica(folder / "P1.scn", tissue, (1024, 2048))
    write_tiff(folder / "P2.tif", tissue)
    assert prepare().coords["P1.scn"].min(axis=0).tolist() == [1024, 2048]
    cache = folder.parent / "cache"
    ready = {"slides": folder, "features": next(cache.iterdir())}
    for source in ({"cache": cache}, ready):
        for bag in read({"image": source}).inputs["image"].details:
            scores = SlideScores(bag.slides[0], bag.boxes(), *np.zeros((3, 4)), 0.5, None)
            rings = [f["geometry"]["coordinates"] for f in geojson(scores, [], "a")["features"]]
            assert (np.min(rings), np.max(rings)) == (0, 256)
