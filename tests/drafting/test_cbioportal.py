import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from mmsub._util.errors import MmsubError
from mmsub.drafting.cbioportal import fetch
from mmsub.study import load_study
from mmsub.trained.checking import check

PATIENTS = [f"TCGA-A{n % 3}-{n:04}" for n in range(12)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.archives.get(self.path[1:].removesuffix(".tar.gz"))
        if content is None:
            return self.send_error(404)
        version = f'"{hashlib.sha256(content).hexdigest()}"'
        resumes = self.headers["Range"] and self.headers["If-Range"] == version
        start = int(self.headers["Range"][6:-1]) if resumes else 0
        self.server.starts.append(start)
        self.send_response(206 if resumes else 200)
        self.send_header("ETag", version)
        self.send_header("Content-Length", len(content) - start)
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start : self.server.breaks_at])

    def log_message(self, *arguments):
        pass


def archive(name, files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as members:
        for file, text in files.items():
            member = tarfile.TarInfo(f"{name}/{file}")
            member.size = len(text)
            members.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def native(**columns):
    return "#Names\n#Notes\n#Types\n#1\n" + pd.DataFrame(columns).to_csv(sep="\t", index=False)


@pytest.fixture(scope="module")
def archives(calls):
    samples = [f"{patient}-01" for patient in PATIENTS]
    atlas = {
        "data_clinical_patient.txt": native(
            PATIENT_ID=PATIENTS, SUBTYPE=["BRCA_LumA", "BRCA_Basal"] * 6, AGE=range(40, 52)
        ),
        "data_clinical_sample.txt": native(PATIENT_ID=PATIENTS, SAMPLE_ID=samples),
        "data_cna.txt": pd.DataFrame(dict.fromkeys(samples, calls["P1"])).to_csv(sep="\t"),
        "data_mutations.txt": "not needed",
        "../../data_cna.txt": "outside its folder",
    }
    fields = load_study("tcga_brca").modalities["clinical"].fields
    columns = {field.headings[0]: "[Not Available]" for field in fields.values()}
    firehose = {"data_clinical_patient.txt": native(PATIENT_ID=PATIENTS, AGE=50, **columns)}
    studies = {"brca_tcga_pan_can_atlas_2018": atlas, "brca_tcga": firehose, "other": atlas}
    return {name: archive(name, files) for name, files in studies.items()}


@pytest.fixture
def server(archives, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.archives, server.starts, server.breaks_at = dict(archives), [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["tcga_brca", "other"])
def test_a_fetched_study_is_ready_to_use(server, tmp_path, name):
    report = check(*fetch(name, out=tmp_path / "out", url=server.url))
    assert report.ok and report.patients.loc["Total"].tolist() == [12, 12, 12]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert not list(tmp_path.rglob("data_mutations.txt"))


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_download_resumes_unless_the_file_changed(server, tmp_path, is_updated):
    server.breaks_at = 5000
    with pytest.raises(MmsubError, match="again to resume"):
        fetch("other", out=tmp_path, url=server.url)
    server.breaks_at = None
    if is_updated:
        server.archives["other"] = server.archives["brca_tcga_pan_can_atlas_2018"]
    expected = hashlib.sha256(server.archives["other"]).hexdigest()
    _, data = fetch("other", out=tmp_path, url=server.url, sha256=[expected])
    assert server.starts[-1] == (0 if is_updated else 5000)
    assert expected in data.read_text()


def test_a_damaged_archive_leaves_nothing(server, tmp_path):
    damaged = bytearray(server.archives["other"])
    damaged[-6] ^= 1
    server.archives["other"] = damaged
    with pytest.raises(MmsubError, match="damaged"):
        fetch("other", out=tmp_path, url=server.url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("absent", {}, "answers 404"),
        ("../other", {}, "not a study's ID"),
        ("other", {"sha256": ["0" * 64]}, "not among those given"),
        ("other", {"label": "PAM50"}, "no column 'PAM50'"),
    ],
)
def test_refusals(server, tmp_path, name, options, cause):
    with pytest.raises(MmsubError, match=cause):
        fetch(name, out=tmp_path, url=server.url, **options)


def test_an_archive_that_expands_too_far_is_refused(server, tmp_path):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as members:
        member = tarfile.TarInfo("other/data_mutations.txt")
        member.size = 48 << 20
        members.addfile(member, io.BytesIO(bytes(member.size)))
    server.archives["other"] = content.getvalue()
    with pytest.raises(MmsubError, match="expands past the limit"):
        fetch("other", out=tmp_path, url=server.url)


def meta(kind, datatype, file, more=""):
    return f"genetic_alteration_type: {kind}\ndatatype: {datatype}\ndata_filename: {file}\n{more}"


def fetched(server, tmp_path, files, samples=None):
    """A study whose clinical files, too, have names that only their meta files give."""
    samples = samples or {f"S{n}": f"P{n}" for n in range(12)}
    patients = sorted(set(samples.values()))
    clinical = {
        "people.txt": native(PATIENT_ID=patients, SUBTYPE=["A", "B"] * 6, AGE=range(40, 52)),
        "tumours.txt": native(PATIENT_ID=list(samples.values()), SAMPLE_ID=list(samples)),
        "meta_people.txt": meta("CLINICAL", "PATIENT_ATTRIBUTES", "people.txt"),
        "x_meta_tumours.txt": meta("CLINICAL", "SAMPLE_ATTRIBUTES", "tumours.txt"),
    }
    server.archives["own"] = archive("own", files | clinical)
    study, data = fetch("own", out=tmp_path, url=server.url)
    report = check(study, data)
    assert report.ok, report
    return load_study(study).modalities.get("cnv"), data.read_text(), report.patients.loc["Total"]


def each_sample(calls):
    return pd.DataFrame({f"S{n}": calls.iloc[:, n % 3] for n in range(12)})


def test_the_meta_files_say_which_calls_to_take(server, tmp_path, calls):
    files = {
        "data_cna_consensus.txt": each_sample(calls)[:40].to_csv(sep="\t"),
        "data_CNA_RAE.txt": each_sample(calls).to_csv(sep="\t"),
        "data_cna.txt": "not calls",
        "meta_a.txt": meta("COPY_NUMBER_ALTERATION", "DISCRETE", "data_cna_consensus.txt"),
        "meta_b.txt": meta("COPY_NUMBER_ALTERATION", "DISCRETE", "data_CNA_RAE.txt"),
        "meta_c.txt": meta("COPY_NUMBER_ALTERATION", "CONTINUOUS", "data_cna.txt"),
        "LICENSE": "Terms",
    }
    cnv, data, usable = fetched(server, tmp_path, files)
    assert usable["cnv"] == 12 and not cnv.panel
    assert "see LICENSE in own" in data


def test_a_study_of_panels_is_drafted_on_the_genes_of_every_panel(server, tmp_path, calls):
    deep = np.random.default_rng(0).choice([-2, 0, 2], (400, 13), p=[0.1, 0.8, 0.1])
    deep[:150, :2], deep[150:300, 2:4], deep[300:, ::2] = 2, -2, 0
    samples = {f"S{n}": f"P{n % 12}" for n in range(13)}
    versions = pd.Series(["old", "new"] * 6 + ["old"], list(samples), name="cna")
    files = {
        "calls.txt": pd.DataFrame(deep, calls.index[::48][:400], list(samples)).to_csv(sep="\t"),
        "panels.txt": versions.rename_axis("SAMPLE_ID").to_csv(sep="\t"),
        "meta_cna.txt": meta("COPY_NUMBER_ALTERATION", "DISCRETE", "calls.txt"),
        "meta_panels.txt": meta("GENE_PANEL_MATRIX", "GENE_PANEL_MATRIX", "panels.txt"),
    }
    cnv, data, usable = fetched(server, tmp_path, files, samples)
    assert (list(cnv.panel), cnv.levels) == (list(calls.index[::48][:300]), "deep")
    assert usable["cnv"] == 12
    assert "no licence file" in data and "LICENSE" not in data


def test_segments_serve_where_the_calls_cannot(server, tmp_path, calls, segments):
    noise = each_sample(calls).apply(np.random.default_rng(0).permutation)
    table = pd.concat(segments[segments.ID == "P1"].assign(ID=f"S{n}") for n in range(12))
    files = {
        "data_cna.txt": noise.to_csv(sep="\t"),
        "own.seg": table.to_csv(sep="\t", index=False),
        "meta_seg.txt": meta(
            "COPY_NUMBER_ALTERATION", "SEG", "own.seg", "reference_genome_id: hg38"
        ),
    }
    _, data, usable = fetched(server, tmp_path, files)
    assert usable["cnv"] == 12 and "build: hg38" in data
    assert "Not used" in (tmp_path / "study.yaml").read_text()


def test_overwrite_downloads_a_bad_archive_again_and_keeps_a_good_one(server, tmp_path):
    (tmp_path / "other.tar.gz").write_bytes(archive("other", {"notes.txt": "no tables"}))
    with pytest.raises(MmsubError, match="has no data_clinical"):
        fetch("other", out=tmp_path, url=server.url)
    for _ in range(2):
        assert check(*fetch("other", out=tmp_path, url=server.url, overwrite=True)).ok
        assert server.starts == [0]
