"""A workbook's sheet as it looks to its user."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

import python_calamine as calamine

from mmsub._util.errors import MmsubError
from mmsub.readers.spelling import heading_key, some

type Rows = list[list[Any]]

# The built-in number formats that show percentages.
_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}
_FILLED_CELL = re.compile(rb"<(?:\w+:)?c( [^>]*[^>/])>")
_PLACE = re.compile(rb' r="([A-Z]+)(\d+)"')
_STYLE = re.compile(rb' s="(\d+)"')


def workbook_rows(file: IO[bytes], path: Path, *, sheet: str | None, max_cells: int) -> Rows:
    """The rows of `sheet`, or of the only visible sheet that holds anything."""
    try:
        archive = ZipFile(file) if is_zipfile(file) else None
        file.seek(0)
        book = calamine.load_workbook(io.BytesIO(file.read()))
        names = [own.name for own in book.sheets_metadata if _is_shown(own)]
        if sheet is not None:
            chosen = [name for name in book.sheet_names if heading_key(name) == heading_key(sheet)]
            chosen = [sheet] if sheet in chosen else chosen
        found = []
        for name in names if sheet is None else chosen:
            if (rows := _rows(book, name, archive, path, max_cells)) or sheet is not None:
                found.append(rows)
            if len(found) > 1:
                break
    except MmsubError:
        raise
    except calamine.PasswordError:
        raise MmsubError(f"{path} needs a password. Save a copy without one.") from None
    except Exception as error:  # a damaged file can fail anywhere in the zip, its XML or its cells
        raise MmsubError(
            f"{path} is a zip archive or a damaged workbook ({error}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None
    if len(found) > 1 or (sheet is not None and not found):
        cause = "has several sheets" if sheet is None else f"has no sheet {sheet!r}"
        raise MmsubError(
            f"{path} {cause}. Add `sheet:` to the data file, or --sheet to `mmsub init`, with one "
            f"of {some(names, 20)}."
        )
    return found[0] if found else []


def _is_shown(sheet: calamine.SheetMetadata) -> bool:
    is_visible = sheet.visible == calamine.SheetVisibleEnum.Visible
    return is_visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet


def _rows(
    book: calamine.CalamineWorkbook, name: str, archive: ZipFile | None, path: Path, max_cells: int
) -> Rows:
    formats = []
    if archive and "xl/workbook.xml" in archive.namelist():
        formats = list(_formats(archive, name, path, max_cells))
    # calamine does not know an OpenDocument's merged cells.
    has_merges = not (archive and "content.xml" in archive.namelist())
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    rows: Rows = sheet.to_python(skip_empty_area=False)
    for row, column, code in formats:
        with suppress(IndexError):  # a formula without a value
            rows[row][column] = _as_shown(rows[row][column], code)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if has_merges else ():
        # A title is alone in its row, and must not come to look like a header.
        if top < len(rows) and sum(cell != "" for cell in rows[top]) > 1:
            for cells in rows[top : bottom + 1]:
                for column in range(left, min(right + 1, len(cells))):
                    cells[column] = rows[top][left]
    return rows


def _as_shown(value: Any, code: str) -> Any:
    if type(value) not in (int, float):
        return value
    if code.endswith("%"):
        return f"{value * 100:.12g}%"
    return str(int(value)).zfill(len(code)) if value.is_integer() else value


def _formats(
    archive: ZipFile, name: str, path: Path, max_cells: int
) -> Iterator[tuple[int, int, str]]:
    """The row, column and format of each percentage, and of each number with leading zeros.

    calamine gives no formats. It also fills the whole rectangle round a sheet's cells, so its size
    is checked here first.
    """
    codes = _format_codes(archive)
    columns: dict[bytes, int] = {}
    height = 0
    for cell in _FILLED_CELL.finditer(archive.read(_sheet_part(archive, name))):
        if not (place := _PLACE.search(cell[1])):
            continue
        if place[1] not in columns:
            letters = enumerate(reversed(place[1]))
            columns[place[1]] = sum((letter - ord("@")) * 26**at for at, letter in letters)
        height = max(height, row := int(place[2]))
        if codes and (style := _STYLE.search(cell[1])) and int(style[1]) in codes:
            yield row - 1, columns[place[1]] - 1, codes[int(style[1])]
    if height * max(columns.values(), default=0) > max_cells:
        raise MmsubError(
            f"{path}: the sheet {name!r} is past the limit of {max_cells:,} cells. Delete any "
            "stray cell far from the table, or save it as CSV."
        )


def _format_codes(archive: ZipFile) -> dict[int, str]:
    """By style, the number formats that change what a number says."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = styles.iterfind("{*}numFmts/*")
    known = _PERCENT_FORMATS | {code.attrib["numFmtId"]: code.attrib["formatCode"] for code in own}
    codes = [known.get(style.get("numFmtId", ""), "") for style in styles.iterfind("{*}cellXfs/*")]
    return {at: code for at, code in enumerate(codes) if re.fullmatch(r".*(?<!\\)%|00+", code)}


def _sheet_part(archive: ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    sheet = next(sheet for sheet in sheets if sheet.get("name") == name)
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(own.attrib["Target"] for own in links if own.get("Id") == link)
    return "xl/" + target.removeprefix("/").removeprefix("xl/")
