"""Finding each patient's prepared or ready files, for training and prediction."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log, tracked
from mmsub.readers.reading import Reading
from mmsub.slides.cache import Entry
from mmsub.slides.finding import find_files
from mmsub.slides.settings import SlideSettings, require_slides_extra
from mmsub.slides.sources import SlideFile, SlideSource


@dataclass(frozen=True)
class StoredSlide:
    """A slide's `.h5` file, and the slide itself if the data file names it."""

    name: str
    path: Path
    slide: SlideFile | None = None
    recorded_origin: tuple[int, int] | None = None

    def slide_file(self) -> SlideFile:
        if self.slide is None:
            raise MmsubError(
                f"This needs the slide file of {self.name}. Name its folder as slides in the data "
                "file."
            )
        return self.slide

    def origin(self) -> tuple[int, int]:
        """Where the slide's bounds begin, in level-0 pixels. QuPath counts from there."""
        if self.recorded_origin is not None or self.slide is None:
            return self.recorded_origin or (0, 0)
        with self.slide.open() as slide:
            return slide.origin

    def picture(self) -> tuple[Array, float]:
        """The whole slide in RGB, about 1,000 pixels long, and the level-0 pixels in each."""
        with self.slide_file().open() as slide:
            from mmsub.slides.overview import Overview

            overview = Overview(slide, SlideSettings(patch_microns=128))
        return overview.picture, overview.picture_downsample


class HasLayout(Protocol):
    @property
    def layout(self) -> dict[str, Any]: ...


class StoredSlides[Content: HasLayout]:
    """Yields each patient with what `load` made of each usable file. `layout` is then set."""

    def __init__(
        self,
        source: SlideSource,
        settings: SlideSettings,
        reading: Reading,
        load: Callable[[Path], Content],
    ) -> None:
        self._source, self._reading, self._load = source, reading, load
        self._settings = settings if source.ready else _as_prepared(settings, source.cache, reading)
        self._folder = source.ready or source.cache / self._settings.cache_name()
        self._failures: list[str] = []
        self.layout = ""

    def __iter__(self) -> Iterator[tuple[str, list[tuple[StoredSlide, Content]]]]:
        first = ""
        for patient, slides in tracked(self._by_patient().items(), f"Reading {self._folder}"):
            usable = []
            for stored, reason in slides:
                try:
                    if reason:
                        raise MmsubError(reason)
                    content = self._load(stored.path)
                except MmsubError as error:
                    reason = str(error).replace(stored.path.name, "The slide's file")
                    self._failures.append(f"{stored.name}: {reason}")
                    continue
                layout = json.dumps(self._layout_of(content), sort_keys=True)
                self.layout, first = self.layout or layout, first or stored.path.name
                if layout != self.layout:
                    raise MmsubError(
                        f"{self._folder} mixes encoders or settings: {first} has {self.layout}, "
                        f"and {stored.path.name} has {layout}. Make them all the same way."
                    )
                usable.append((stored, content))
                self._reading.count("slides")
            if usable:
                yield patient, usable
            else:
                self._reading.unusable(patient, reason)
        self._report_failures()

    def _layout_of(self, content: Content) -> dict[str, Any]:
        """A file that was kept from the first preparation stands for one of the study's."""
        if self._source.ready:
            return content.layout
        version = self._settings.recorded_version()
        if "mmsub_layout" not in content.layout:
            return content.layout | version
        recorded = json.loads(content.layout["mmsub_layout"]) | version
        return content.layout | {"mmsub_layout": json.dumps(recorded, sort_keys=True)}

    def _report_failures(self) -> None:
        if not self._failures:
            return
        if not self.layout and self._reading.for_training:
            raise MmsubError(f"No slide in {self._folder} is usable. {self._failures[0]}")
        self._reading.count("unusable slides", len(self._failures))
        for failure in self._failures[:20]:
            self._reading.note(failure)
        log.warning(
            "%s: %d slides are unusable and left out. `mmsub check` gives the reasons.",
            self._reading.name,
            len(self._failures),
        )

    def _by_patient(self) -> dict[str, list[tuple[StoredSlide, str]]]:
        """Each wanted patient's slides, with the reason why one failed to be prepared."""
        files = self._source.slide_files(self._settings, self._source.listing())
        if self._source.ready:
            paths = find_files(self._folder, {".h5", ".hdf5"})
        else:
            names = list(files) or self._cached_names()
            paths = {name: Entry(self._folder, name).path(".h5") for name in names}
        patients: dict[str, list[tuple[StoredSlide, str]]] = {}
        unprepared = []
        for name, path in paths.items():
            patient, reason = self._reading.patient_of(name), ""
            stored = StoredSlide(name, path, files.get(name))
            if patient is None or not self._reading.wants(patient):
                continue
            if not self._source.ready:
                entry = Entry(self._folder, name)
                record = entry.record()
                if record is None or (files and not record.describes(files[name])):
                    unprepared.append(name)
                elif record.failed:
                    reason = record.result
                else:
                    stored = StoredSlide(
                        name, entry.output(".h5", record), stored.slide, record.origin
                    )
            patients.setdefault(patient, []).append((stored, reason))
        if unprepared:
            if files:
                require_slides_extra()
            raise MmsubError(
                f"{len(unprepared):,} of the slides for {self._reading.name}, such as "
                f"{unprepared[0]}, are new, changed or not prepared with this study's settings. "
                "Run `mmsub slides STUDY --data DATA` first."
            )
        return patients

    def _cached_names(self) -> list[str]:
        """A slide that was queued has a record, so a run that was cut short shows as such."""
        names = sorted(path.stem for path in self._folder.glob("[!.]*.json"))
        if not names:
            raise MmsubError(
                f"{self._source.cache} holds nothing prepared with this study's settings. Name the "
                "folder of slides in the data file, and run `mmsub slides STUDY --data DATA`."
            )
        return names


def _as_prepared(settings: SlideSettings, cache: Path, reading: Reading) -> SlideSettings:
    """A cache that holds only the first preparation is read as that, and its layout says so."""
    first = settings.first_preparation()
    if (cache / settings.cache_name()).is_dir() or not (cache / first.cache_name()).is_dir():
        return settings
    log.warning(
        "%s: the cache was made without colour profiles or quality control, and its features will "
        "not mix with new ones. Run `mmsub slides` once, which keeps what still holds, or write "
        "`preparation: 1` in the study.",
        reading.name,
    )
    return first
