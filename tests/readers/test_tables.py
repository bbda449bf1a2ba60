import gzip
import io
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsub.readers.spelling import parse_number
from mmsub.readers.tables import read_table

CLEAN = "patient_id,age,er_status,grade\n007,55.5,Positive,G2\nMÜLLER-2,61,Negative,\n"
RECORDS = {
    "007": {"age": 55.5, "er_status": "Positive", "grade": "G2"},
    "MÜLLER-2": {"age": 61, "er_status": "Negative"},
}
HEADER, *ROWS = CLEAN.splitlines()
TABS = CLEAN.replace(",", "\t")


def records(cohort):
    return dict(zip(cohort.patients, cohort.inputs["clinical"].details, strict=True))


def frame():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"patient_id": str})


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


FORMS = {
    "clean": CLEAN,
    "tabs": TABS,
    "gzip": gzip.compress(TABS.encode()),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal comma": CLEAN.replace("55.5", '"55,5"'),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": TABS.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": f"Breast unit, export of May\nPatient,all,,\n\n{CLEAN}",
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": f'#Patient Identifier\tAge\tER\tGrade\n#"a\tb\tc\td\n#1\t1\t1\t1\n{TABS}',
    "commented header": f"#{TABS}",
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces and case": CLEAN.replace(",", " , ").swapcase().replace("_", "\u00a0"),
    "footnote": CLEAN + "\nExported by the registry\n",
    "trimmed ends": CLEAN.replace(",\n", "\n"),
    "totals": CLEAN + "Total,116.5,,\n",
    "summaries": CLEAN + "Mean (SD),58,,\nMin,55.5,,\nMAX,61,,\n",
    "descriptions": CLEAN.replace(
        "grade\n", "grade\nNumber of the case,Age in years,Receptor,WHO\n"
    ),
    "two header rows": CLEAN.replace(HEADER, "Patient ID,Age,ER,,Grade\n,years,Status,%,").replace(
        "ive,", "ive,1,"
    ),
    "units": CLEAN.replace("grade\n", "grade\n,(years),-,\n"),
    "REDCap's record_id": CLEAN.replace("patient_id", "record_id"),
    "R's write.table": '"age" "er_status" "grade"\n'
    '"007" 55.5 "Positive" "G2"\n"MÜLLER-2" 61 "Negative" NA\n',
    "repeated header and row": CLEAN + CLEAN,
    "split record": CLEAN.replace("55.5,Positive,G2", "55.5,,\n007,,Positive,G2"),
    "R's row names": f"{HEADER}\n1,{ROWS[0]}\n2,{ROWS[1]}\n",
    "kept as text": CLEAN.replace("007", '"=""007"""'),
    "parquet": frame().to_parquet(),
    "parquet with an index": frame().set_index("patient_id").to_parquet(),
    "frame": frame(),
    "frame with an index": frame().set_index("patient_id").rename_axis(None),
    "workbook": workbook(a=[["Title"], [], HEADER.split(","), *frame().fillna("").values.tolist()]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(read, form):
    assert records(read("clinical", FORMS[form])) == RECORDS


@pytest.mark.parametrize(
    "missing", ["[Not Available]", "[Not Evaluated]", "[Pending]", "'--", "NA", "n/a", "#N/A", "GX"]
)
def test_spellings_of_missing(read, missing):
    assert records(read("clinical", CLEAN.replace("Negative,", f"Negative,{missing}"))) == RECORDS


def test_a_sheet_is_chosen_and_never_guessed(read, refusal):
    rows = [line.split(",") for line in CLEAN.splitlines()]
    content = workbook(Notes=[["a", "b"], [1, 2]], Patients=rows)
    assert "several sheets" in refusal("clinical", content)
    assert "'Notes', 'Patients'" in refusal("clinical", content, sheet="Other")
    assert records(read("clinical", content, sheet="patients")) == RECORDS


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id", "share"])
    book.active.append([7, 0.07])
    book.active["A2"].number_format, book.active["B2"].number_format = "000", "0%"
    book.save(tmp_path / "a.xlsx")
    assert [list(row) for row in read_table(tmp_path / "a.xlsx").rows] == [["007", "7%"]]


def test_merged_cells_are_filled_and_hidden_sheets_passed_over(read):
    book, file = openpyxl.Workbook(), io.BytesIO()
    rows = [["Export"], ["Patient ID", "ER", None, "Age"], [None, "Status", "%"]]
    for row in [*rows, ["P1", "Positive", 90, 50], ["P2", None, 80, 60]]:
        book.active.append(row)
    for cells in ("A1:D1", "A2:A3", "B2:C2", "D2:D3", "B4:B5"):
        book.active.merge_cells(cells)
    book.create_sheet("Lists").append(["a", "b"])
    book["Lists"].sheet_state = "hidden"
    book.save(file)
    assert records(read("clinical", file.getvalue())) == {
        "P1": {"age": 50, "er_status": "Positive"},
        "P2": {"age": 60, "er_status": "Positive"},
    }


def test_groups_above_the_header_tell_its_headings_apart(tmp_path):
    (tmp_path / "a.csv").write_text(",ER,,PR,,\nid,Status,%,Status,%,Age\nP1,+,9,-,0,50\n")
    headings = read_table(tmp_path / "a.csv", headings=["age"]).headings
    assert headings == ["id", "ER Status", "ER %", "PR Status", "PR %", "Age"]


def test_a_stray_cell_does_not_fill_the_memory(refusal):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"] = book.active["XFD1000000"] = "x"
    book.save(file)
    assert "stray cell" in refusal("clinical", file.getvalue())


def test_a_matrix_from_r_is_read(read):
    inputs = read("table", '"P1" "P2"\n"cg00000001" 0.5 NA\n"cg00000002" 1 2\n').inputs["table"]
    assert inputs.patients == ["P1", "P2"] and inputs.features[0].tolist() == [0.5, 1]


def zipped(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "x")
        archive.filelist[0].file_size = size
    return file.getvalue()


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "cut-off or damaged gzip": gzip.compress(CLEAN.encode())[:-12],
    "cut-off Parquet": frame().to_parquet()[:-20],
    "damaged workbook": FORMS["workbook"][:-40],
    "expands past the limit": zipped(2_000_000_000),
    "400 times its size": gzip.compress(b"0" * (1 << 20)) * 5000,
    "line past the limit": b"0" * (17 << 20),
    "web page": b"<!DOCTYPE html><p>Sign in",
    "not text": bytes(range(256)),
    "no rows": "patient_id,age\n",
    "only one column": "patient_id\nP1\n",
}


@pytest.mark.parametrize("kind", ["clinical", "cnv", "table"])
@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(refusal, kind, cause):
    assert cause in refusal(kind, BAD_FILES[cause])


def test_a_table_that_expands_too_far_is_refused(refusal):
    rows = gzip.compress((b"TP53" + b"\t0" * 50_000 + b"\n") * 40)
    header = "\t".join(["Hugo_Symbol", *(f"S{n}" for n in range(50_000))]) + "\n"
    assert "past the limit" in refusal("cnv", gzip.compress(header.encode()) + rows * 2000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("55.5", "55,5"), "row 2 has 5 cells under 4 headings"),
        (CLEAN[: CLEAN.index("1,Neg")], "row 3 stops short"),
        (CLEAN.replace("Positive", '"Positive'), "row 2 opens a quote"),
        (CLEAN.replace("55.5,", ""), "row 2 has 3 cells under 4 headings"),
        (CLEAN.replace("007", ""), "row 2, column 'patient_id' has values but no ID"),
        (CLEAN.replace("007", "1.23457E+11"), "a spreadsheet rounded the ID"),
        (CLEAN.replace("55.5", '"55,500"'), "could have decimals or thousands"),
        (CLEAN.replace("patient_id", "nummer"), "Add `id_column:`"),
        (CLEAN + "007,56,,\n", "row 4, column 'age': patient 007 has '56', but '55.5'"),
    ],
)
def test_a_mistake_is_named_with_its_place(refusal, content, cause):
    assert cause in refusal("clinical", content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["±1", "é", "\u20131", "‰°§", "Ñu"])
def test_encodings_do_not_depend_on_the_content(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_text(f"id,{text}\n" + f"1,{text}\n" * 50, encoding)
    assert read_table(tmp_path / "a.csv").rows[-1] == ["1", text]


@given(st.floats(-1e9, 1e9), st.sampled_from(["{:.2f}", "{:,.2f}", "{:.3e}", "{:+.0f}"]))
def test_numbers_with_either_decimal_mark(number, style):
    text = style.format(number)
    expected = float(text.replace(",", ""))
    assert parse_number(text, ".") == expected
    assert parse_number(text.translate(str.maketrans(".,", ",.")), ",") == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_first_accent_may_come_late(tmp_path, pack):
    text = "id,note\n" + "".join(f"P{n},{n:0500}\n" for n in range(9000)) + "MÜLLER,é\n"
    (tmp_path / "a.csv").write_bytes(pack(text.encode("cp1252")))
    assert text.index("Ü") > 4 << 20
    assert read_table(tmp_path / "a.csv").rows[-1] == ["MÜLLER", "é"]
