"""The import paths and entry-point groups that the release's documents give."""

import os
import pkgutil
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

import mmsub
from mmsub_simulation import simulate

LIBRARY = "MmsubError Study check explain fetch init load_model load_study predict prepare_slides"
SIMULATION = "compare demo evaluate simulate"
CALLABLES = {
    **{f"mmsub:{name}": () for name in LIBRARY.split()},
    **{f"mmsub_simulation:{name}": () for name in SIMULATION.split()},
    "mmsub:prepare_slides": ("filelock",),
    "mmsub.cli:main": (),
    "mmsub.inputs:Inputs": (),
    "mmsub.settings:Settings": (),
    "mmsub.study:load_study": (),
    "mmsub.modalities:Modality": (),
    "mmsub.networks.model:NetworkModel": ("torch",),
    "mmsub.slides.backbone:Backbone": ("torch", "timm"),
    "mmsub.slides.bags:Bag": (),
    "mmsub.slides.bags:Graphs": (),
    "mmsub.slides.graph_building:graph_from_nuclei": ("cv2",),
    "mmsub_server.coordinator:Coordinator": (),
    "mmsub_client.hospital:Hospital": (),
    "mmsub_simulation.comparison:compare": (),
}
APPS = {
    "mmsub_server.stock:app": "flwr.serverapp:ServerApp",
    "mmsub_client.stock:app": "flwr.clientapp:ClientApp",
    "mmsub_simulation.ray_apps:server": "flwr.serverapp:ServerApp",
    "mmsub_simulation.ray_apps:client": "flwr.clientapp:ClientApp",
}

PLUG_INS = """
import numpy as np

from mmsub.data import DataPath
from mmsub.inputs import Inputs
from mmsub.modalities import Modality
from mmsub.settings import Settings
from mmsub.study import load_study

built_in = load_study({"classes": ["a", "b"], "modalities": {"table": {}}})


class MutationFiles(Settings):
    folder: DataPath


class Mutations(Modality):
    source_type = MutationFiles
    models = ("linear", "mlp")

    genes: tuple[str, ...]

    def read(self, source, reading):
        mutated = {}
        for path in sorted(source.folder.glob("*.txt")):
            patient = reading.patient_of(path.stem)
            if reading.wants(patient):
                mutated.setdefault(patient, set()).update(path.read_text().split())
        rows = [[gene in found for gene in self.genes] for found in mutated.values()]
        features = np.array(rows, dtype=float).reshape(-1, len(self.genes))
        return Inputs(list(mutated), features, self.genes)

    def feature_ranges(self):
        return np.tile([0.0, 1.0], (len(self.genes), 1))


class OwnModel(type(built_in.modalities["table"].model)):
    pass


class OwnFusion(type(built_in.fusion)):
    pass
"""
COMMAND = """
def register(app):
    @app.command()
    def greet():
        print("Hello from a plug-in")
"""


@pytest.mark.parametrize("path", CALLABLES)
def test_a_documented_name_imports(path):
    for module in CALLABLES[path]:
        pytest.importorskip(module)
    found = pkgutil.resolve_name(path)
    assert callable(found)
    assert found.__name__ == path.partition(":")[2]


def test_the_packages_list_their_names():
    assert {*LIBRARY.split(), "__version__"} <= set(mmsub.__all__)
    assert set(SIMULATION.split()) <= set(pkgutil.resolve_name("mmsub_simulation:__all__"))


@pytest.mark.parametrize("path", APPS)
def test_flower_finds_an_app(path):
    assert isinstance(pkgutil.resolve_name(path), pkgutil.resolve_name(APPS[path]))


def install(folder, points):
    """What pip leaves of a package's entry points."""
    metadata = folder / "own-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(points)


def test_a_package_adds_a_modality_a_model_and_a_fusion(released, tmp_path, monkeypatch):
    install(
        tmp_path,
        "[mmsub.modalities]\nmutations = own_plug_ins:Mutations\n"
        "[mmsub.models]\nown_model = own_plug_ins:OwnModel\n"
        "[mmsub.fusion]\nown_fusion = own_plug_ins:OwnFusion\n",
    )
    (tmp_path / "own_plug_ins.py").write_text(PLUG_INS)
    monkeypatch.syspath_prepend(tmp_path)
    folder = released("training")
    genes = {"LumA": "PIK3CA", "LumB": "GATA3", "Basal": "TP53", "Her2": "ERBB2"}
    rows = [line.split(",") for line in (folder / "labels.csv").read_text().splitlines()[1:]]
    (folder / "mutations").mkdir()
    for patient, label, _ in rows:
        (folder / "mutations" / f"{patient}.txt").write_text(genes[label])
    data = folder / "own.yaml"
    data.write_text(
        "labels: {path: labels.csv, column: subtype, site_column: hospital}\n"
        "modalities: {mutations: {folder: mutations}}\n"
    )
    section = {"genes": list(genes.values()), "model": "own_model"}
    study = {"classes": list(genes), "modalities": {"mutations": section}, "fusion": "own_fusion"}
    simulate(study, data, tmp_path / "run")

    model = mmsub.load_model(tmp_path / "run")
    assert type(model.study.modalities["mutations"].model).__name__ == "OwnModel"
    assert type(model.study.fusion).__name__ == "OwnFusion"
    calls = mmsub.predict(model, data).set_index("patient_id").predicted
    assert calls.to_dict() == {patient: label for patient, label, _ in rows}


def test_a_package_adds_a_command(tmp_path):
    install(tmp_path, "[mmsub.commands]\nown = own_commands\n")
    (tmp_path / "own_commands").mkdir()
    (tmp_path / "own_commands" / "__init__.py").touch()
    (tmp_path / "own_commands" / "greet.py").write_text(COMMAND)
    assert entry_points(group="console_scripts")["mmsub"].value == "mmsub.cli:main"
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", "from mmsub.cli import main; main()", "greet"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "Hello from a plug-in\n", result.stderr
