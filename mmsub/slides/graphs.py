"""A slide's graph, and the `.h5` file that holds it."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_format_version, replacing
from mmsub.slides.hdf5 import opened, read_dataset

FORMAT_VERSION = 1
MAX_VALUES = 100_000_000
_ARRAYS = ("features", "coordinates", "edges", "patch_features", "patch_boxes", "patch_nodes")


@dataclass(frozen=True)
class SlideGraph:
    """Nodes are clusters of patches. Lengths are in microns from the slide's top-left corner.

    Attributes:
        features: Nodes by `GraphSettings.node_feature_names()`: the mean over a node's patches.
        coordinates: Each node's x and y.
        edges: Two rows, of sources and targets. Each edge is there in both directions.
        patch_features: Patches by the same features.
        patch_boxes: Each patch's left, top, right and bottom.
        patch_nodes: Each patch's node.
        layout: The settings that made the graph.
        microns_per_pixel: Divide by this to get level-0 pixels. NaN if there was no slide.
    """

    features: Floats
    coordinates: Floats
    edges: Integers
    patch_features: Floats
    patch_boxes: Floats
    patch_nodes: Integers
    layout: dict[str, Any] = field(default_factory=dict)
    microns_per_pixel: float = math.nan

    def __len__(self) -> int:
        return len(self.features)

    @property
    def digest(self) -> str:
        """Of what a network reads."""
        return hashlib.sha256(self.features.tobytes() + self.edges.tobytes()).hexdigest()

    def save(self, path: Path) -> None:
        with replacing(path) as temporary, h5py.File(temporary, "w") as file:
            file.attrs["mmsub_format_version"] = FORMAT_VERSION
            file.attrs["mmsub_layout"] = json.dumps(self.layout, sort_keys=True)
            file.attrs["microns_per_pixel"] = self.microns_per_pixel
            for name in _ARRAYS:
                file[name] = getattr(self, name)

    @classmethod
    def load(cls, path: Path) -> SlideGraph:
        with opened(path) as file:
            if not file.links.exists(b"edges"):
                raise MmsubError(f"{path.name} holds no graph. Name a folder of mmsub's graphs.")
            attributes = h5py.Group(file).attrs
            version = attributes.get("mmsub_format_version")
            check_format_version(version, FORMAT_VERSION, origin=path.name)
            graph = cls(
                **{name: read_dataset(file, name, MAX_VALUES) for name in _ARRAYS},
                layout=dict(json.loads(attributes["mmsub_layout"])),
                microns_per_pixel=float(attributes["microns_per_pixel"]),
            )
        if not graph._is_consistent():
            raise MmsubError(f"The arrays in {path.name} do not fit together. Build it again.")
        return graph

    def _is_consistent(self) -> bool:
        nodes, patches = len(self), self.patch_nodes.size
        shapes = [
            (nodes, width := self.features.shape[-1]),
            (nodes, 2),
            (2, self.edges.shape[-1]),
            (patches, width),
            (patches, 4),
            (patches,),
        ]
        return (
            nodes * patches > 0
            and shapes == [getattr(self, name).shape for name in _ARRAYS]
            and all(np.isfinite(getattr(self, name)).all() for name in _ARRAYS)
            and min(self.features.min(), self.patch_features.min()) >= 0
            and all(
                index.dtype.kind == "i" and ((index >= 0) & (index < nodes)).all()
                for index in (self.edges, self.patch_nodes)
            )
        )
