import shutil
from pathlib import Path

import cv2
import numpy as np
import openslide
import pytest
from PIL import Image

from mmsub._util.errors import MmsubError
from mmsub.slides.tissue import haematoxylin
from tests.slides.scanner_files import write_tiff

CREAM = (245, 235, 218)


def noisy(rgb):
    noise = np.random.default_rng(0).normal(0, 2, rgb.shape)
    return (rgb + noise).clip(0, 255).astype(np.uint8)


def blurred(rgb, microns, scale=0.5):
    return noisy(cv2.GaussianBlur(rgb, (0, 0), microns / scale))


def restained(rgb, strength):
    return (243 * (rgb / 243) ** strength).clip(0, 255).astype(np.uint8)


def immunostained(rgb, nuclei=(0.27, 0.57, 0.78)):
    density = haematoxylin(rgb)[..., None].clip(0)
    return (243 * np.exp(-density * nuclei - 0.15 * np.array([0.65, 0.7, 0.29]))).astype(np.uint8)


def fluorescent(rgb):
    return (haematoxylin(rgb)[..., None].clip(0, 1) * (0, 20, 240) + 6).astype(np.uint8)


def on_glass(rgb, colour, margin=128):
    return noisy(cv2.copyMakeBorder(rgb, *[margin] * 4, cv2.BORDER_CONSTANT, value=colour))


def inked(rgb, colour):
    """A stroke beside the tissue, of several times its area."""
    glass = on_glass(rgb, (243,) * 3, 256)
    stroke = np.zeros(glass.shape, np.float32)
    stroke[:200] = stroke[-200:] = 1
    stroke = cv2.GaussianBlur(stroke, (0, 0), 12)
    return noisy(glass * (1 - stroke) + stroke * colour)


REFUSED = {
    "blurred": (lambda rgb: blurred(rgb, 3), "out of focus"),
    "very blurred": (lambda rgb: blurred(rgb, 8), "out of focus"),
    "blurred on glass": (lambda rgb: blurred(on_glass(rgb, (243,) * 3), 3), "out of focus"),
    "DAB": (immunostained, "not H&E"),
    "counterstain alone": (lambda rgb: immunostained(rgb, (0.75, 0.6, 0.25)), "not H&E"),
    "fluorescence": (fluorescent, "fluorescence"),
    "sparse fluorescence": (lambda rgb: on_glass(fluorescent(rgb), (3, 3, 3), 300), "fluorescence"),
    "dark field": (lambda rgb: on_glass(255 - rgb, (9, 9, 9)), "dark-field"),
    "cream glass": (lambda rgb: noisy(np.full_like(rgb, CREAM)), "no tissue"),
    "blue glass": (lambda rgb: noisy(np.full_like(rgb, (205, 228, 245))), "no tissue"),
}
SOUND = {
    "pale": lambda rgb: restained(rgb, 0.4),
    "dark": lambda rgb: restained(rgb, 1.8),
    "soft": lambda rgb: blurred(rgb, 0.5),
    "padded with black": lambda rgb: on_glass(rgb, (0, 0, 0), 256),
    "cream glass": lambda rgb: on_glass(rgb * np.divide(CREAM, 255), CREAM),
    "pink glass": lambda rgb: on_glass(rgb, (245, 215, 230)),
    "red ink": lambda rgb: inked(rgb, (215, 25, 45)),
    "green ink": lambda rgb: inked(rgb, (40, 170, 140)),
    "black ink": lambda rgb: inked(rgb, (20, 20, 20)),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_gives_its_cause_and_a_thumbnail(fault, folder, tissue, prepare):
    spoil, cause = REFUSED[fault]
    write_tiff(folder / "P1.tif", spoil(tissue), compression="jpeg")
    (row,) = prepare().itertuples()
    assert row.status == "failed" and cause in row.detail
    assert Path(row.thumbnail).is_file()


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_slide_gives_its_tissue_and_no_more(kind, folder, tissue, prepare):
    write_tiff(folder / "P1.tif", SOUND[kind](tissue))
    assert prepare().detail.item().startswith("4 patches.")


def test_partial_blur_is_noted(folder, tissue, prepare):
    write_tiff(folder / "P1.tif", np.hstack([tissue, blurred(tissue, 2.5)]))
    assert "50% of the tissue is out of focus" in prepare().detail.item()


def real_images(shared_data):
    """Each with its µm/px. The TCGA section and the inked tile state none."""
    for path in shared_data.glob("nuclei/*DX1.png"):
        yield path.stem, np.asarray(Image.open(path).convert("RGB"))[:512, :512], 0.25
    for name, corner, scale in [
        ("CMU-1-Small-Region.svs", (800, 1800), 0.5),
        ("tcga-cr-7395-01a-01-ts1.svs", (2300, 1900), 1),
        ("medium-nuclei-score-green-pen-level1.png", (0, 0), 1),
    ]:
        with openslide.open_slide(shared_data / "slides" / name) as slide:
            rgb = np.asarray(slide.read_region(corner, 0, (512, 512)).convert("RGB"))
            yield name[:4], rgb, scale
    yield "fat", np.pad(rgb[300:480, 40:250], ((99, 99), (99, 99), (0, 0)), "symmetric"), 1


def test_real_tissue_passes_lighter_and_darker_and_fails_blurred(shared_data, folder, prepare):
    for name, rgb, scale in real_images(shared_data):
        options = {"resolution": (1e4 / scale,) * 2, "compression": "jpeg"}
        for percent in (70, 100, 130):
            write_tiff(folder / f"{name}{percent}.tif", restained(rgb, percent / 100), **options)
        write_tiff(folder / f"blurred {name}.tif", blurred(rgb, 3, scale), **options)
    table = prepare()
    is_blurred = table.index.str.startswith("blurred")
    assert len(table) == 28
    assert table[~is_blurred].detail.str.fullmatch(r"\d+ patches\.").all(), table.detail.to_dict()
    assert table[is_blurred].detail.str.contains("out of focus").all(), table.detail.to_dict()


@pytest.mark.parametrize("fault", ["DAB", "very blurred"])
def test_the_data_file_overrules_a_refusal(fault, folder, tissue, prepare, read):
    for name in ("P1", "P2"):
        write_tiff(folder / f"{name}.tif", REFUSED[fault][0](tissue))
    table = prepare(accept=["P1.tif"])
    assert table.status.tolist() == ["prepared", "failed"]
    assert "accepted by the data file" in table.detail["P1.tif"]
    assert prepare(accept="P1").status["P1.tif"] == "cached"
    with pytest.raises(MmsubError, match="Run `mmsub slides"):
        read({"image": {"slides": folder, "cache": folder.parent / "cache"}})
    assert prepare().status["P1.tif"] == "failed"
    with pytest.raises(MmsubError, match="accept: Unknown slide 'P3'"):
        prepare(accept=["P3"])


def test_in_a_browser_the_worst_come_first_and_names_stay_text(folder, tissue, prepare):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    odd = 'b <img src=x> #1 50%".tif'
    write_tiff(folder / "a.tif", tissue)
    write_tiff(folder / odd, blurred(tissue, 0.5))
    write_tiff(folder / "c.tif", immunostained(tissue))
    (folder / "d.tif").touch()
    (folder / "notes.txt").touch()
    path = Path(prepare().report.iloc[0]).with_name("slides.html")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_load_state("networkidle")
        assert page.locator("figcaption b").all_inner_texts() == ["c.tif", "d.tif", odd, "a.tif"]
        widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
        assert widths == [256] * 3
        assert "notes.txt" in page.inner_text("table")
        assert all(url.startswith(path.parent.as_uri()) for url in requests)
