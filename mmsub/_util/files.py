"""Reading and writing files, so that a crash leaves none half-written and none is lost unasked."""

import csv
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any

from mmsub._util.errors import MmsubError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_limited(path: Path, max_bytes: int, *, what: str) -> bytes:
    """The whole of a file that should be `what`. Reading stops at the limit."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise MmsubError(
            f"Cannot read {path}: {error.strerror}. Check the path: it should be {what}."
        ) from None
    if len(content) > max_bytes:
        raise MmsubError(f"{path} is over the limit of {max_bytes >> 20} MB, so it is not {what}.")
    return content


def check_outputs(paths: Iterable[Path], *, overwrite: bool) -> None:
    """Stop, before any work is done, if an output exists or cannot be written."""
    for path in paths:
        if path.exists() and not overwrite:
            raise MmsubError(f"{path} already exists. Choose another --out, or add --overwrite.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise MmsubError(f"{folder} is not a folder you can write to. Choose another --out.")


@contextmanager
def replacing(path: Path, *, durably: bool = False) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    With `durably`, it then survives a power cut.
    """
    new_folders = sum(not parent.exists() for parent in path.absolute().parents)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield temporary
        if durably:
            sync(temporary, *temporary.rglob("*"))
        if temporary.is_dir() and path.is_dir():
            previous = path.rename(temporary.with_name(f"{temporary.name}.previous"))
            temporary.rename(path)
            shutil.rmtree(previous)
        else:
            temporary.replace(path)
        if durably:
            sync(*path.absolute().parents[: new_folders + 1])
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def write_durably(path: Path, *content: bytes | memoryview, mode: int = 0o600) -> None:
    """Write a file that survives a power cut once this returns. Only its owner can read it."""
    with replacing(path, durably=True) as temporary:
        temporary.touch(mode)
        with temporary.open("wb") as file:
            file.writelines(content)


def sync(*paths: Path) -> None:
    """Wait until the disk holds these files, and the names in these folders."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table whose text a spreadsheet will not run as a formula."""
    table = table.apply(_as_cells).rename(columns=_as_text)
    with replacing(path) as temporary:
        table.to_csv(temporary, index=False, quoting=csv.QUOTE_MINIMAL)


def _as_cells(column: pd.Series) -> pd.Series:
    if column.dtype == "str":
        return column.mask(column.str.startswith(_FORMULA_STARTS), "'" + column)
    if column.dtype != float:
        return column.map(_as_text)
    # Arrow finds a number's shortest digits seven times as fast as Python. They spell only whole,
    # tiny and huge numbers differently.
    differs = ~column.abs().between(1e-4, 1e9) | (column == column.round())
    digits = column.astype("float64[pyarrow]").astype("large_string[pyarrow]").astype("str")
    digits[differs.to_numpy()] = column[differs].astype("str").array
    return digits


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


class Changes:
    """Called, it says whether any of these files or folders has changed since the last call."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self._seen: list[object] | None = None

    def __call__(self) -> bool:
        stamps: list[object] = []
        for path in self._paths:
            with suppress(FileNotFoundError):
                found = path.stat()
                stamps.append((path, found.st_ino, found.st_mtime_ns))
                # A clock's tick can hide a second change to a folder.
                if S_ISDIR(found.st_mode):
                    stamps.append({(entry.name, entry.inode()) for entry in os.scandir(path)})
        changed, self._seen = stamps != self._seen, stamps
        return changed


def check_format_version(found: object, supported: int, *, origin: object) -> None:
    """Refuse stored data that this release cannot read whole."""
    if found != supported:
        raise MmsubError(
            f"{origin} has format version {found}, and this mmsub reads version {supported}. "
            "Upgrade mmsub."
        )


def shipped_configs() -> Path:
    """A wheel holds the shipped studies and examples inside the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / "configs").is_dir() else package.parent) / "configs"
