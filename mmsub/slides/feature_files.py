"""One slide's patch features in an `.h5` file, as TRIDENT, CLAM, STAMP and mmsub write them."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5f

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_format_version
from mmsub.readers.spelling import heading_key
from mmsub.slides.hdf5 import opened, read_dataset, read_whole

FORMAT_VERSION = 1
MAX_WIDTH = 65_536
MAX_PATCHES = 5_000_000
_VALUES_PER_BLOCK = 1 << 22

# Attributes that say how the features were made. The others name the slide or a folder.
_SETTINGS = {
    b".": (b"extractor", b"tile_size_um", b"tile_size_px", b"mmsub_layout"),
    b"features": (b"encoder",),
    b"coords": (b"patch_size", b"target_magnification"),
}
# Other tools and scripts name the encoder as they please.
_NAMES_THE_ENCODER = re.compile(
    r"(patch|tile|feature|foundation)?(encoder|extractor|model|backbone)(name|id)?"
)


@dataclass(frozen=True)
class FeatureSum:
    """The sum of a file's patch features, their number, and how they were made.

    In mmsub's own files, `tissue` is each patch's tissue share, and the richest come first.
    `encoder` is any record of one. `first_layout` is `layout` as release 0.1.0 read it.
    """

    total: Floats
    patches: int
    layout: dict[str, Any]
    tissue: Floats | None
    encoder: str
    first_layout: dict[str, Any]


def sum_features(path: Path) -> FeatureSum:
    """Add up a file's patches a block at a time."""
    with opened(path) as file:
        dataset = _features(file, path)
        patches, width = math.prod(dataset.shape[:-1]), dataset.shape[-1]
        layout, tissue = {"width": width, **_recorded_settings(file)}, None
        first_layout, encoder = dict(layout), layout.get("encoder") or layout.get("extractor")
        if "mmsub_layout" in layout:
            encoder = json.loads(str(layout["mmsub_layout"])).get("encoder")
            version = h5py.Group(file).attrs["mmsub_format_version"]
            check_format_version(version, FORMAT_VERSION, origin=path.name)
            tissue = read_dataset(file, "tissue", MAX_PATCHES)
        elif not encoder and (encoder := _named_encoder(file, dataset)):
            layout["encoder"] = encoder
        total = np.zeros(width)
        for block in _blocks(dataset, patches, width):
            total += block.sum(axis=0, dtype=np.float64)
    if not np.isfinite(total).all():
        raise MmsubError(f"{path.name} holds features that are not finite. Encode the slide again.")
    return FeatureSum(total, patches, layout, tissue, str(encoder or ""), first_layout)


def load_features(path: Path, rows: Integers | None = None) -> Floats:
    """All of a file's patches, or only those at `rows`, which must rise."""
    with opened(path) as file:
        dataset = _features(file, path)
        features = read_whole(dataset) if rows is None else _read_rows(dataset, path, rows)
    return features.reshape(-1, features.shape[-1]).astype(np.float32, copy=False)


def _read_rows(dataset: h5d.DatasetID, path: Path, rows: Integers) -> Array:
    """From a dataset that lies in one piece, copying is several times quicker than HDF5."""
    offset, size = dataset.get_offset(), math.prod(dataset.shape) * dataset.dtype.itemsize
    if offset is None or dataset.get_storage_size() != size:
        return h5py.Dataset(dataset)[(0,) * (dataset.rank - 2) + (rows,)]
    stored = np.memmap(path, dataset.dtype, "r", offset, dataset.shape[-2:])
    return np.asarray(stored).take(rows, axis=0)


def load_boxes(path: Path) -> Floats:
    """Each patch's left, top, right and bottom in level-0 pixels. NaN where the file is silent."""
    with opened(path) as file:
        patches = math.prod(_features(file, path).shape[:-1])
        # STAMP's coordinates are in microns, and it does not record the slide's µm/px.
        is_in_pixels = file.links.exists(b"coords") and not file.links.exists(b"feats")
        coords = h5d.open(file, b"coords") if is_in_pixels else None
        if coords is None or math.prod(coords.shape or ()) != 2 * patches:
            return np.full((patches, 4), np.nan)
        corners, side = read_whole(coords).reshape(-1, 2).astype(float), math.nan
        if h5a.exists(coords, b"patch_size_level0"):
            side = float(h5py.Dataset(coords).attrs["patch_size_level0"])
    return np.hstack([corners, corners + side])


def _features(file: h5f.FileID, path: Path) -> h5d.DatasetID:
    name = next((name for name in (b"features", b"feats") if file.links.exists(name)), None)
    if name is None:
        raise MmsubError(
            f"{path.name} has no dataset 'features' or 'feats'. Name the folder of encoded "
            "features, not the folder of patch coordinates."
        )
    dataset = h5d.open(file, name)
    shape = dataset.shape or ()
    if not shape or math.prod(shape[:-2]) != 1 or dataset.dtype.kind not in "fiu":
        raise MmsubError(f"{path.name} holds no table of patches by features. Encode it again.")
    if 0 in shape:
        raise MmsubError(f"{path.name} holds no patches. Check that the slide shows tissue.")
    if shape[-1] > MAX_WIDTH or math.prod(shape[:-1]) > MAX_PATCHES:
        raise MmsubError(
            f"{path.name} is over the limit of {MAX_PATCHES:,} patches or {MAX_WIDTH:,} features. "
            "Check that it holds patch features."
        )
    return dataset


def _blocks(dataset: h5d.DatasetID, patches: int, width: int) -> Iterator[Array]:
    rows = _VALUES_PER_BLOCK // width
    if patches <= rows:
        yield read_whole(dataset).reshape(patches, width)
        return
    table = h5py.Dataset(dataset)
    for start in range(0, patches, rows):
        yield table[..., start : start + rows, :].reshape(-1, width)


def _recorded_settings(file: h5f.FileID) -> dict[str, Any]:
    return {
        name.decode(): _plain(h5py.Group(file)[owner].attrs[name])
        for owner, names in _SETTINGS.items()
        if owner == b"." or file.links.exists(owner)
        for name in names
        if h5a.exists(file, name, obj_name=owner)
    }


def _named_encoder(file: h5f.FileID, features: h5d.DatasetID) -> str:
    """Of a path only the last part is kept, since the rest is the site's own."""
    for owner, kind in ((features, h5py.Dataset), (file, h5py.Group)):
        attributes = kind(owner).attrs if h5a.get_num_attrs(owner) else {}
        for name in sorted(attributes):
            value = (
                _plain(attributes[name]) if _NAMES_THE_ENCODER.fullmatch(heading_key(name)) else 0
            )
            if isinstance(value, str):
                return re.split(r"[/\\]", value.rstrip("/"))[-1]
    return ""


def _plain(value: Any) -> str | float:
    """One spelling for a value, whichever HDF5 type its writer chose."""
    if isinstance(value, np.number):
        return round(float(value), 4)
    return value.decode() if isinstance(value, bytes) else str(value)
