"""Accounting for every file in a folder: it is a slide, a part of one, or left out for a reason."""

import configparser
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mmsub._util.errors import MmsubError

PICTURES = {".png", ".jpg", ".jpeg"}
# Slides all the same, so each fails with a reason.
CLOSED_FORMATS = {
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".vsi": "Olympus VSI",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray SDPC",
    ".jp2": "bare JPEG 2000",
}
_TIFFS = {".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ndpi", ".scn", ".bif"}
_SLIDES = {*_TIFFS, ".mrxs", ".vms", ".vmu", ".svslide", ".czi", *CLOSED_FORMATS, *PICTURES}
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"ZISRAWFILE")
_WHOLE_SLIDE_DICOM = "1.2.840.10008.5.1.4.1.1.77.1.6"
_PREVIEW = re.compile(r"[-_. ](thumb(nail)?|macro|label|map|overview|preview)\d*$", re.IGNORECASE)
_MAX_INDEX_BYTES = 1 << 20


@dataclass(frozen=True)
class Listing:
    """The file to open for each slide's name, and the reason for each file that is left out."""

    slides: dict[str, Path]
    left_out: dict[Path, str]


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files under `folder`, by their names without the suffix, which lead to patients."""
    files, _ = _walk(folder)
    paths = [path for path in files if path.suffix.lower() in suffixes]
    if not paths:
        raise _nothing_in(folder, suffixes, files)
    return _by_name((_name(path), path) for path in paths)


def find_slides(folder: Path, skip: Path | None = None) -> Listing:
    """A slide is known by its suffix or else by its first bytes. `skip` is the cache."""
    every, hidden = _walk(folder, skip)
    left_out = dict.fromkeys(hidden, "It is hidden.")
    files = _without_parts(every)
    slides = [(_name(path), path) for path in files if path.suffix.lower() in _SLIDES]
    taken = {text for name, path in slides for text in (name, path.name)}
    dicoms = []
    for path in (path for path in files if path.suffix.lower() not in _SLIDES):
        start = _first_bytes(path)
        if start[128:] == b"DICM" or path.suffix.lower() == ".dcm":
            dicoms.append(path)
        elif not start.startswith(_SIGNATURES):
            left_out[path] = "It is not in a format of slides."
        elif _name(path) in taken:
            left_out[path] = "It has the name of another slide, and looks like a copy or a part."
        else:
            slides.append((_name(path), path))
    slides += _dicom_slides(dicoms, folder, [path for _, path in slides], left_out)
    if not slides:
        raise _nothing_in(folder, _SLIDES | {".dcm"}, every)
    scans = {name for name, path in slides if path.suffix.lower() not in PICTURES}

    def is_preview(name: str, path: Path) -> bool:
        return path.suffix.lower() in PICTURES and bool({name, _PREVIEW.sub("", name)} & scans)

    return Listing(_by_name(slide for slide in slides if not is_preview(*slide)), left_out)


def _walk(folder: Path, skip: Path | None = None) -> tuple[list[Path], list[Path]]:
    """The files under `folder`, and its hidden files and folders."""
    if not folder.is_dir():
        raise MmsubError(f"{folder} is not a folder. Check the path in the data file.")
    files: list[Path] = []
    hidden: list[Path] = []
    visited = {skip.resolve()} if skip and skip.resolve() != folder.resolve() else set()
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        unseen = {name for name in (*folders, *names) if name.startswith((".", "@eaDir"))}
        folders[:] = [name for name in folders if name not in unseen]
        files += (Path(parent, name) for name in names if name not in unseen)
        hidden += (Path(parent, name) for name in unseen)
    return sorted(files), sorted(hidden)


def _without_parts(files: list[Path]) -> list[Path]:
    """Hamamatsu's index names the files beside it. MIRAX and Olympus keep theirs in a folder."""
    parts: set[Path] = set()
    for path in files:
        match path.suffix.lower():
            case ".vms" | ".vmu":
                parts.update(path.parent / name for name in _named_in(path) if name != path.name)
            case ".mrxs":
                parts.add(path.with_suffix(""))
            case ".vsi":
                parts.add(path.with_name(f"_{path.stem}_"))
    return [path for path in files if parts.isdisjoint((path, *path.parents))] if parts else files


def _named_in(index: Path) -> list[str]:
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        parser.read_string(os.fsdecode(_first_bytes(index, _MAX_INDEX_BYTES)).lstrip("\ufeff"))
    except configparser.Error:
        return []
    return [value for section in parser.values() for value in section.values() if "." in value]


def _dicom_slides(
    paths: list[Path], root: Path, other_slides: list[Path], left_out: dict[Path, str]
) -> Iterator[tuple[str, Path]]:
    """One slide for each series. A series with a folder to itself takes that folder's name."""
    series = defaultdict(list)
    for path in paths:
        if (uid := _series_of(path)) is None:
            left_out[path] = "It is a DICOM file, but not of a slide."
        else:
            series[path.parent, uid].append(path)
    scans = [path.parent for path in other_slides if path.suffix.lower() not in PICTURES]
    # A damaged file has no series. It fails by itself, and costs the others no name.
    in_folder = Counter([*scans, *(folder for folder, uid in series if uid[0].isdigit())])
    for (folder, uid), files in series.items():
        # OpenSlide finds the other levels from any one file.
        largest = max(files, key=lambda path: path.stat().st_size if path.exists() else 0)
        # Archives nest a series in folders that are named by UIDs.
        names = [
            n for n in folder.relative_to(root).parts if not re.fullmatch(r"\d+(\.\d+){3,}", n)
        ]
        is_alone = names and in_folder[folder] == 1 and uid[0].isdigit()
        yield names[-1] if is_alone else largest.stem, largest


def _series_of(path: Path) -> str | None:
    """None if it is no slide. A file that cannot be read is a series of its own."""
    if not find_spec("pydicom"):
        raise MmsubError(
            f"{path} is a DICOM file, and listing those needs the slides extra. Install it, or "
            "name only the cache in the data file."
        )
    from pydicom import dcmread

    try:
        header = dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        if header.file_meta.MediaStorageSOPClassUID != _WHOLE_SLIDE_DICOM:
            return None
        return str(header.SeriesInstanceUID) or f"file {path.name}"
    except Exception:
        return f"file {path.name}"


def _first_bytes(path: Path, count: int = 132) -> bytes:
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def _name(path: Path) -> str:
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def _by_name(named: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in sorted(named):
        if found.setdefault(name, path) is not path:
            raise MmsubError(
                f"{found[name]} and {path} have the same name, and a slide's name decides its "
                "patient. Rename or remove one, or name a folder that holds only one of them."
            )
    return found


def _nothing_in(folder: Path, suffixes: Collection[str], files: list[Path]) -> MmsubError:
    commonest = Counter(path.suffix for path in files).most_common(1)
    held = f" It holds {commonest[0][0] or 'other'} files." if files else ""
    return MmsubError(
        f"{folder} holds no file ending in {', '.join(sorted(suffixes))}.{held} Check the path."
    )


def _unreadable(error: OSError) -> None:
    raise MmsubError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")
