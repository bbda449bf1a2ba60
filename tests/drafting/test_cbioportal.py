import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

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
