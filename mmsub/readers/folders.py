"""A folder with one file for each sample."""

from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub.readers.reading import Reading, sample_name

MAX_FILES = 100_000
# What a download or a file manager leaves beside the samples' files.
_NOT_SAMPLES = ("readme", "manifest", "annotations", "license", "md5sum", "gdc_sample_sheet")


def sample_files(folder: Path, reading: Reading) -> dict[str, list[Path]]:
    """Each wanted patient's files, at any depth.

    A file is named after its sample. If all have one name, their folders are.
    """
    paths = []
    for path in folder.rglob("*"):
        parts = path.relative_to(folder).parts
        is_aside = any(part.startswith((".", "~$")) for part in parts)
        is_aside |= path.name.casefold().startswith(_NOT_SAMPLES)
        if not is_aside and sample_name(path.name) != path.name and path.is_file():
            paths.append(path)
        if len(paths) > MAX_FILES:
            raise MmsubError(f"{folder} is past the limit of {MAX_FILES:,} files. Check the path.")
    if not paths:
        raise MmsubError(f"{folder} holds no table, such as P1.tsv. Check the path.")
    by_folder = len(paths) > 1 and len({path.name for path in paths}) == 1
    files: dict[str, list[Path]] = {}
    for path in sorted(paths):
        patient = reading.patient_of(path.parent.name if by_folder else sample_name(path.name))
        if patient is not None and reading.wants(patient):
            files.setdefault(patient, []).append(path)
    return files
