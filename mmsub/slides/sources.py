"""Where a site keeps its slides, and what it made from them."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from mmsub._util.errors import MmsubError
from mmsub.settings import DataPath, Settings, Text, unknown_name
from mmsub.slides.settings import COARSEST_SCALE, FINEST_SCALE, require_slides_extra

if TYPE_CHECKING:
    from mmsub.slides.reader import Slide


_PICTURES = {".png", ".jpg", ".jpeg"}
_READABLE = {".svs", ".tif", ".tiff", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".svslide", ".czi"}
# Listed too, so that each gets a reason and is not passed over.
_UNREADABLE = {".isyntax", ".vsi", ".kfb", ".sdpc", ".qptiff", ".jp2"}

Scale = Annotated[float, Field(ge=FINEST_SCALE, le=COARSEST_SCALE, strict=True)]


@dataclass(frozen=True)
class SlideFile:
    """A slide, with the µm/px that overrides its own and the one to use if it has none."""

    path: Path
    microns_per_pixel: float | None = None
    fallback: float | None = None

    def open(self) -> Slide:
        require_slides_extra()
        from mmsub.slides.reader import Slide

        return Slide(self.path, self.microns_per_pixel, self.fallback)


class SlideSource(Settings):
    """Slides with their cache, or only the cache, or a folder of ready files."""

    ready_key: ClassVar[str]

    slides: DataPath | None = None
    cache: DataPath = Field(default=Path("slide_cache"), validate_default=True)
    microns_per_pixel: float | dict[Text, float] | None = None
    weights: DataPath | None = None

    @field_validator("microns_per_pixel", mode="before")
    @classmethod
    def _is_a_scale(cls, given: Any) -> Any:
        try:
            scales = given.values() if isinstance(given, dict) else [given]
            TypeAdapter(list[Scale | None]).validate_python(list(scales))
        except ValidationError:
            raise ValueError(
                f"Give a number from {FINEST_SCALE} to {COARSEST_SCALE:g}, or one for each slide's "
                "name. A 40x scan has about 0.25 µm/px, and a 20x scan 0.5."
            ) from None
        return given

    @model_validator(mode="after")
    def _names_a_folder(self) -> Self:
        if not (self.slides or self.ready or "cache" in self.model_fields_set):
            raise ValueError(f"Name a folder as slides, as cache or as {self.ready_key}.")
        return self

    @property
    def ready(self) -> Path | None:
        return getattr(self, self.ready_key)

    def slide_files(self) -> dict[str, SlideFile]:
        """The files under `slides`, by their names without the suffix."""
        if self.slides is None:
            return {}
        paths = find_files(self.slides, _READABLE | _UNREADABLE | _PICTURES, skip=self.cache)
        given = self.microns_per_pixel
        if not isinstance(given, dict):
            return {name: SlideFile(path, fallback=given) for name, path in paths.items()}
        known = [*paths, *(path.name for path in paths.values())]
        for name in given.keys() - known:
            raise MmsubError(f"microns_per_pixel: {unknown_name('slide', name, known[:2000])}")
        return {
            name: SlideFile(path, given.get(path.name, given.get(name)))
            for name, path in paths.items()
        }


def find_files(
    folder: Path, suffixes: Collection[str], skip: Path | None = None
) -> dict[str, Path]:
    """The files under `folder`, by their names without the suffix, which lead to patients."""
    if not folder.is_dir():
        raise MmsubError(f"{folder} is not a folder. Check the path in the data file.")
    paths, others = [], Counter[str]()
    visited = {skip.resolve()} if skip and skip.resolve() != folder.resolve() else set()
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = [name for name in folders if not name.startswith((".", "@eaDir"))]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in suffixes:
                paths.append(path)
            else:
                others[path.suffix] += 1
    if not paths:
        held = f" It holds {others.most_common(1)[0][0] or 'other'} files." if others else ""
        raise MmsubError(
            f"{folder} holds no file ending in {', '.join(sorted(suffixes))}.{held} Check the path."
        )
    return _by_name(paths)


def _by_name(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: (path.suffix.lower() in _PICTURES, str(path))):
        other = found.setdefault(path.stem.removesuffix(".ome"), path)
        is_preview = path.suffix.lower() in _PICTURES and other.suffix.lower() not in _PICTURES
        if other is not path and not is_preview:
            raise MmsubError(
                f"{other} and {path} have the same name, and a slide's name decides its patient. "
                "Rename or remove one, or name a folder that holds only one of them."
            )
    return dict(sorted(found.items()))


def _unreadable(error: OSError) -> None:
    raise MmsubError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")
