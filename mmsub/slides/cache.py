"""The cache: a folder for each set of settings, and in it three files for each slide.

`NAME.h5` holds the features or the graph, and `NAME.jpg` the thumbnail. `NAME.json` is completed
last, and records either what the slide was or why it failed. Where the first preparation's
folder already holds the very same result, the record alone is written, and points there.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from mmsub._util.files import check_format_version, write_json
from mmsub.slides.sources import SlideFile

FORMAT_VERSION = 1
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 14


@dataclass(frozen=True)
class Record:
    """What became of one slide. `result` is the reason if it `failed`.

    Attributes:
        sharpness: With `eosin`, what quality control measured.
        overruled: Whether it is in use only because the data file accepts it.
        origin: The corner of the slide's bounds, in level-0 pixels.
        kept_in: The name of the folder that holds the `.h5`, if it is not the record's own.
    """

    size: int
    modified: int
    sample: str
    microns_per_pixel: float | None
    fallback: float | None
    weights: str
    used_fallback: bool = True
    failed: bool = True
    result: str = ""
    notes: tuple[str, ...] = ()
    sharpness: float | None = None
    eosin: float | None = None
    overruled: bool = False
    origin: tuple[int, int] | None = None
    kept_in: str = ""

    @classmethod
    def of(cls, slide: SlideFile, weights: str) -> Record:
        """The record of a slide before any work on it."""
        size, modified = _size_and_time(slide.path)
        sample = _sample(slide.path, size)
        return cls(size, modified, sample, slide.microns_per_pixel, slide.fallback, weights)

    def describes(self, slide: SlideFile) -> bool:
        """Whether this is still the same file, at the same scale."""
        if slide.microns_per_pixel != self.microns_per_pixel:
            return False
        if self.overruled and not slide.accepted:
            return False
        if self.used_fallback and slide.fallback != self.fallback:
            return False
        size, modified = _size_and_time(slide.path)
        if (size, modified) == (self.size, self.modified):
            return True
        # A copy of a sound slide keeps its work. A new copy of a damaged one may be mended.
        is_sound = not (self.failed or self.notes)
        return is_sound and size == self.size and _sample(slide.path, size) == self.sample


@dataclass(frozen=True)
class Entry:
    """One slide's place in the cache."""

    folder: Path
    name: str

    def path(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{suffix}"

    def output(self, suffix: str, record: Record) -> Path:
        """Where the `.h5` or `.jpg` of this record lies."""
        folder = self.folder.with_name(record.kept_in) if record.kept_in else self.folder
        return folder / f"{self.name}{suffix}"

    def record(self) -> Record | None:
        """None if the slide has not been prepared, or its files are no longer whole."""
        try:
            fields = dict(json.loads(self.path(".json").read_bytes()))
            version = fields.pop("format_version")
            check_format_version(version, FORMAT_VERSION, origin=self.path(".json"))
            output_bytes = fields.pop("output_bytes")
            record = Record(**fields)
            is_whole = record.failed or self.output(".h5", record).stat().st_size == output_bytes
        except FileNotFoundError, ValueError, TypeError, KeyError:
            return None
        return record if is_whole else None

    def queue(self) -> None:
        write_json(self.path(".json"), {"format_version": FORMAT_VERSION})
        for suffix in (".h5", ".jpg"):
            self.path(suffix).unlink(missing_ok=True)

    def finish(self, record: Record) -> None:
        output_bytes = 0 if record.failed else self.output(".h5", record).stat().st_size
        fields = {"format_version": FORMAT_VERSION, "output_bytes": output_bytes, **asdict(record)}
        write_json(self.path(".json"), fields)


def _size_and_time(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _sample(path: Path, size: int) -> str:
    """A hash of pieces from all over the file. Hashing it all would outlast preparing it."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            for piece in range(_SAMPLES + 1):
                file.seek(max(size - _SAMPLE_BYTES, 0) * piece // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return ""
    return digest.hexdigest()
