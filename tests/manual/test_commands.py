"""The manual's commands run as they are written, on synthetic files with the names it uses."""

import json
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from mmsub import load_study
from mmsub.cli import build_app
from mmsub.deployment.check_in import Notice
from mmsub.deployment.documents import Proposal
from mmsub_client.hospital import Hospital
from mmsub_client.proposals import Proposals
from mmsub_server.coordinator import Coordinator
from mmsub_simulation import simulate
from mmsub_simulation.synthetic.hospitals import CLASSES
from mmsub_simulation.synthetic.tables import write_cnv, write_patch_features
from tests.manual.pages import FENCED, ROOT, commands

ATLAS = "brca_tcga_pan_can_atlas_2018"
EXTERNAL, TRAINING = ("A2", "D8", "E2"), ("A8", "AN", "BH")
PER_SITE = 24
# By the name of a slow command's output: options that cut its work, beside two folds for ten.
QUICKER = {
    "folds": [],
    "comparison": ["--fusion=SE", "--fusion=T={layers: 1, width: 8, rounds: 1}"],
    "paper": ["--fusion=SE", "--set=modalities.cnv.model.hidden=[4]"],
}


def run(*words):
    out = words[words.index("--out") + 1] if "--out" in words else None
    quicker = ["--folds=2", *QUICKER[out]] if out in QUICKER and "--folds" not in words else []
    result = CliRunner().invoke(build_app(), [*words, *quicker], catch_exceptions=False)
    assert result.exit_code == 0, (words, result.output)
    return result.output


def read_page(page, filled):
    """Its text, with each placeholder `filled` in."""
    text = (ROOT / page).read_text()
    for name, value in ({"P017": "DEMO-A017", "study.example.org": "127.0.0.1"} | filled).items():
        text = text.replace(name, value)
    return text


def follow(page, *, python=False, only=(), skip=(), filled=None):
    """Run a page's commands in order: those with a word in `only`, but none in `skip`."""
    for language, block in FENCED.findall(read_page(page, filled or {})):
        if language == "python" and python:
            exec(block, {})
        for words in commands(block):
            if set(words).isdisjoint(skip) and (not only or set(words) & set(only)):
                run(*words)


def clinical_records(patients, generator):
    """Each field of the shipped study. Only the ER status says anything about the class."""
    fields = load_study("tcga_brca").modalities["clinical"].fields
    records = pd.DataFrame({field.headings[0]: "NA" for field in fields.values()}, patients.index)
    is_luminal = patients["subtype"].str.startswith("Lum") ^ (generator.random(len(patients)) < 0.1)
    records[fields["er_status"].headings[0]] = np.where(is_luminal, "Positive", "Negative")
    records[fields["age"].headings[0]] = generator.integers(30, 90, len(patients))
    # The study `paper` has one more.
    return records.assign(PATIENT_ID=patients["patient_id"], fraction_genome_altered="NA")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A folder with six made-up hospitals, in the files of the two TCGA-BRCA archives."""
    folder, generator = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0)
    rows = [
        (f"TCGA-{site}-{number:04}", CLASSES[number % len(CLASSES)], site)
        for site in (*EXTERNAL, *TRAINING)
        for number in range(PER_SITE)
    ]
    patients = pd.DataFrame(rows, columns=["patient_id", "subtype", "hospital"])
    ids, samples = patients["patient_id"], patients["patient_id"] + "-01"
    tables = {
        f"{ATLAS}/data_clinical_patient.txt": pd.DataFrame(
            {
                "PATIENT_ID": ids,
                "SUBTYPE": patients["subtype"],
                "AGE": generator.integers(30, 90, len(ids)),
            }
        ),
        f"{ATLAS}/data_clinical_sample.txt": pd.DataFrame(
            {"PATIENT_ID": ids, "SAMPLE_ID": samples}
        ),
        "brca_tcga/data_clinical_patient.txt": clinical_records(patients, generator),
        "labels.txt": patients,
    }
    tables["brca_metabric/data_clinical_patient.txt"] = tables[
        f"{ATLAS}/data_clinical_patient.txt"
    ].rename(columns={"SUBTYPE": "CLAUDIN_SUBTYPE"})
    for name, table in tables.items():
        (folder / name).parent.mkdir(exist_ok=True)
        table.to_csv(folder / name, sep="\t", index=False)
    write_cnv(folder / ATLAS / "data_cna.txt", patients.assign(patient_id=samples), generator)
    write_patch_features(folder / "features", patients, generator)
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A page that gains a `fetch` must fail here, not download.
    monkeypatch.setattr("mmsub.drafting.cbioportal.DATAHUB", "")


@pytest.fixture
def local_archives(cohort, tmp_path_factory, monkeypatch):
    """`mmsub fetch` gets the made-up cohort from this machine."""
    served = tmp_path_factory.mktemp("archives")
    for name in (ATLAS, "brca_tcga", "brca_metabric"):
        with tarfile.open(served / f"{name}.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(cohort / name, name)
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("mmsub.drafting.cbioportal.DATAHUB", address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture
def own_files(cohort, tmp_path):
    """A data file for the shipped study, under each name that the pages give it."""
    content = {
        "labels": {"path": "labels.txt", "column": "subtype", "site_column": "hospital"},
        "modalities": {
            "cnv": {"path": f"{ATLAS}/data_cna.txt"},
            "clinical": {"path": "brca_tcga/data_clinical_patient.txt"},
            "image": {"features": "features"},
        },
    }
    shutil.copytree(cohort, tmp_path, dirs_exist_ok=True)
    for name in ("data.yaml", "new.yaml", "other.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(content))


@pytest.fixture(scope="module")
def trained(synthetic_files, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    simulate(*synthetic_files, out)
    return out


@pytest.fixture
def demo(synthetic_files, trained, tmp_path):
    """The demo's files and its run, under each name that the how-to pages give them."""
    shutil.copytree(synthetic_files[1].parent, tmp_path, dirs_exist_ok=True)
    for name in ("new_patients.yaml", "cohort.yaml"):
        shutil.copy("data.yaml", name)
    for name in ("run", "run1"):
        shutil.copytree(trained, name)


def test_the_tutorial(local_archives, tmp_path):
    follow("docs/tutorial.md", python=True)
    trained_on = json.loads((tmp_path / "run" / "run.json").read_text())["sites"]
    assert set(trained_on) == {f"site {site}" for site in TRAINING}
    validated = pd.read_csv("validation/predictions.csv")["patient_id"]
    assert validated.str[5:7].value_counts().to_dict() == dict.fromkeys(EXTERNAL, PER_SITE)


def test_the_readme(own_files, tmp_path):
    follow("README.md", skip=["demo"])
    assert len(pd.read_csv("calls.csv")) == 6 * PER_SITE
    assert (tmp_path / "external" / "report.html").exists()


def test_the_demo_and_then_slides(tmp_path, monkeypatch):
    distributed, torch = pytest.importorskip("distributed"), pytest.importorskip("torch")
    monkeypatch.setattr("mmsub_simulation.synthetic.study._PATIENTS_PER_SLIDE", 6)
    follow("README.md", only=["demo"])
    assert (tmp_path / "mmsub-demo" / "report.html").exists()

    monkeypatch.chdir("mmsub-demo/data")
    shutil.copytree("../model", "run/model")
    shutil.copy("data.yaml", "new_patients.yaml")
    follow("docs/how-to/predict.md", only=["slides"])
    torch.save({"weight": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        filled = {
            "tcp://scheduler:8786": cluster.scheduler_address,
            "/models/encoder": str(tmp_path),
        }
        follow("docs/how-to/slides.md", filled=filled)
    assert (tmp_path / "model.safetensors").exists()


def test_comparing_fusions(own_files, tmp_path):
    pytest.importorskip("torch")
    follow("docs/how-to/compare-fusions.md")
    assert len(list(tmp_path.glob("*/comparison.md"))) == 3


@pytest.mark.parametrize(
    ("page", "python", "written"),
    [
        ("predict.md", True, "pages/index.html"),
        ("validate.md", False, "local/model/model.json"),
        ("explain.md", True, "why/explanation.html"),
        ("add-a-modality.md", True, "run2/model/model.json"),
    ],
)
def test_using_a_model(demo, tmp_path, page, python, written):
    # This model has no slide files. The demo's test runs that command.
    follow(f"docs/how-to/{page}", python=python, skip=["slides"])
    assert (tmp_path / written).exists()


def test_starting_from_your_own_files(demo, local_archives, tmp_path):
    shutil.rmtree("run")
    shutil.copy("clinical.csv", "patients.csv")
    shutil.copy("labels.csv", "samples.csv")
    shutil.copy("cnv.txt.gz", "calls.txt")
    follow("docs/how-to/your-own-files.md")
    assert set(load_study("brca_metabric/study.yaml").classes) == set(CLASSES)
    shutil.rmtree("my_study")
    follow("docs/how-to/your-own-files.md", python=True, skip=["init", "check", "--out", "fetch"])
    assert (tmp_path / "my_study" / "study.yaml").exists() and (tmp_path / "tcga_brca").exists()
    assert (tmp_path / "run" / "model" / "model.json").exists()


def test_enrolling_proposing_and_deciding(own_files, monkeypatch):
    """`serve` and `run` need real processes, which tests/deployment starts."""
    coordinator, hospital = "docs/how-to/coordinator.md", "docs/how-to/hospital.md"
    follow(coordinator, only=["init"])
    shutil.copy("coordinator/invitation.json", ".")
    follow(hospital, only=["init"])
    shutil.copy("hospital/card.json", "north.json")
    for name in ("south", "east"):
        Hospital.init(name, "invitation.json", name=name, data="data.yaml")
        shutil.copy(f"{name}/card.json", f"{name}.json")
    simulate("tcga_brca", "data.yaml", "coordinator/results/ID")
    follow(coordinator, only=["add", "propose"])
    entries = Coordinator("coordinator").entries().values()
    jobs = {entry.agreement.job: entry.agreement for entry in entries}
    assert sorted(jobs) == ["survey", "train", "validate"]

    # As the node does, when the coordinator offers a job.
    training = jobs["train"]
    job, content = training.fingerprint, Proposal(agreement=training).model_dump_json()
    notice = Notice(open=[job], attached=[job]).model_dump_json()
    Proposals(Hospital("hospital")).check_in([notice.encode(), content.encode()])
    filled = {
        "confirm\n": f"confirm --fingerprint {training.members_fingerprint}\n",
        "approve ID": f"approve {job[:12]} --fingerprint {job}",
    }
    follow(hospital, only=["proposals", "confirm"], filled=filled)
    monkeypatch.setattr("builtins.input", lambda prompt: job)
    follow(hospital, python=True, only=["approve"], filled=filled)
    assert Hospital("hospital").agreement == training

    # What the pages' tables and sentences name.
    for words in (["card"], ["status", "--json"], ["audit"], ["models"], ["decline", job[:12]]):
        run("client", *words)
    for words in (["proposals"], ["status", "--json"], ["models"], ["resume", job[:12]]):
        run("server", *words)
    run("server", "resume", job[:12], "--without", "east")
    run("server", "withdraw", job[:12])
    assert "Removed east" in run("server", "remove", "east")
    assert "Revoked south" in run("server", "revoke", "south")
    assert list(Coordinator("coordinator").register.sites) == ["North Hospital"]
    follow(hospital, only=["recover"], filled={"recover --officer": "recover --spent 1 --officer"})
    assert "The disk was replaced" in run("client", "audit")

    shutil.rmtree("coordinator")
    monkeypatch.setattr(Coordinator, "serve", lambda coordinator: None)
    follow(coordinator, python=True, skip=["server"])
    assert Coordinator("coordinator").agreement.job == "survey"
