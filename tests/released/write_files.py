"""Write `files/`: what users of the release have on their disks. Every patient is synthetic.

This runs under commit a59c812 with its `slides` extra, and imports that commit's internals. It
records where the files came from. Never run it under a later commit, and never edit the files to
make a test pass: users cannot write theirs again.

    python tests/released/write_files.py [models] [deployment] [studies]
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from derived_keys import write_keys

import mmsub
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator
from mmsub_simulation import simulate
from mmsub_simulation.synthetic import slides, tables
from mmsub_simulation.synthetic.hospitals import CLASSES, class_numbers

FILES = Path(__file__).absolute().parent / "files"
SITES = ("north", "south", "east")
QUICK = {"rounds": 3, "patience": None, "learning_rate": 0.02}
TABLES = {"clinical": tables.CLINICAL_SECTION, "assay": {"kind": "table", "range": [-6, 6]}}
SECTIONS = {
    **TABLES,
    "cnv": tables.CNV_SECTION,
    "image": {**slides.IMAGE_SETTINGS, "patches_per_patient": 6},
    "graph": slides.GRAPH_SETTINGS,
    "encoded": {
        "kind": "image",
        "encoder": "local/tiny",
        "patch_microns": 128,
        "patches_per_patient": 3,
    },
}
CACHED = {"slides": "slides", "cache": "slide_cache"}
SOURCES = {
    "clinical": {"path": "clinical.csv"},
    "assay": {"path": "assay.csv"},
    "cnv": {"path": "cnv.txt.gz"},
    "image": CACHED,
    "graph": CACHED,
    "encoded": {**CACHED, "weights": "encoder"},
}
LABELS = {"path": "labels.csv", "column": "subtype", "site_column": "hospital"}
FUSIONS = {
    "weighted_logits": {"bias": False, "contrasts": [["LumA", "LumB"]]},
    "simple_ensemble": {},
    "max_model": {},
    "weighted_ensemble": {},
    "meta_learner": {"hidden": [6], "rounds": 3},
    "intermediate": {"hidden": [6], "rounds": 3, "learning_rate": 0.02},
    "transformer": {"layers": 2, "width": 8, "heads": 2, "rounds": 2, "learning_rate": 0.02},
}


def study_of(models, **keys):
    sections = {name: {**SECTIONS[name], "model": model} for name, model in models.items()}
    return {"classes": list(CLASSES), "modalities": sections, "device": "cpu", **keys}


def network(kind, **keys):
    return {"kind": kind, **QUICK, **keys}


def trained_studies():
    both = dict.fromkeys(TABLES, "linear")
    few = {"privacy": {"min_patients": 2}, "inner_folds": 2}
    private = {"privacy": {"epsilon": 8}}
    mlp = network("mlp", hidden=[6, 5])
    backbone = network("backbone", hidden=[4], pooling="mean_logits", learning_rate=1e-3)
    return {
        "linear": study_of({**both, "cnv": "linear"}),
        "private_linear": study_of(both, **private),
        "slide_linear": study_of({"image": "linear", "graph": "linear"}, **few),
        "mlp": study_of({"clinical": mlp, "assay": "linear"}, seed=7),
        "private_mlp": study_of({"assay": {**mlp, "private_steps": 5}}, **private),
        "snn": study_of({"cnv": network("snn", hidden=[2, 3], learning_rate=1e-4)}),
        "attention": study_of({"image": network("attention", hidden=[6], attention=4)}, **few),
        "patches": study_of({"image": network("patches", hidden=[6])}, **few),
        "pna": study_of({"graph": network("pna", hidden=[6, 5, 4])}, **few),
        "pna_batch_norm": study_of(
            {"graph": network("pna", hidden=[4, 4], normalisation="batch")}, **few
        ),
        "text": study_of({"clinical": network("text", pretrained="text_encoder")}),
        "backbone": study_of({"encoded": backbone | {"head_learning_rate": 0.02}}, **few),
        **{kind: study_of(both, fusion={"kind": kind, **keys}) for kind, keys in FUSIONS.items()},
    }


def save_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values, indent=1) + "\n")


def save_yaml(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def write_tables(folder, count, *, seed):
    folder.mkdir(parents=True, exist_ok=True)
    generator, numbers = np.random.default_rng(seed), np.arange(count)
    patients = pd.DataFrame(
        {
            "patient_id": [f"P{seed}{number:03}" for number in numbers],
            "subtype": np.array(CLASSES)[numbers % 4],
            "hospital": np.array(SITES)[numbers % 3],
        }
    )
    patients.to_csv(folder / "labels.csv", index=False)
    tables.write_clinical(folder / "clinical.csv", patients[numbers % 7 != 5], generator)
    values = generator.normal(size=(count, 5)) + 1.5 * np.eye(4, 5)[numbers % 4]
    assay = pd.DataFrame(values.round(3), patients.patient_id, [f"probe{n}" for n in range(5)])
    assay[numbers % 7 != 6].to_csv(folder / "assay.csv")
    return patients


def write_slides(folder, patients, *, seed):
    for number, label in enumerate(class_numbers(patients)):
        path = folder / "slides" / f"{patients.patient_id[number]}.tiff"
        slides.write_slide(path, label, seed + number, microns_per_pixel=1)
    names = ("image", "graph", "encoded")
    data = save_yaml(folder / "slides.yaml", {"modalities": {n: SOURCES[n] for n in names}})
    results = mmsub.prepare_slides(study_of(dict.fromkeys(names, "linear")), data, workers=1)
    assert (results.status == "prepared").all(), results.detail.tolist()
    return results


def write_encoders(image, text):
    import timm
    import torch
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    torch.manual_seed(0)
    arguments = {"channels": (4, 4, 4, 4), "stem_width": 4}
    model = timm.create_model("test_resnet", num_classes=0, **arguments)
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1.0}
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 32, 32))
    image.mkdir(parents=True)
    timm.models._hub.save_for_hf(model, image, model_args=arguments, safe_serialization=True)

    words = ["[UNK]", "[PAD]", ":", ";", "er", "pr", "her2", "status", "grade", "age"]
    words += ["positive", "negative", "g1", "g2", "g3"]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=64,
        pad_token_id=1,
        initializer_range=0.5,
    )
    transformers.AutoModel.from_config(config).save_pretrained(text)
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(text / "tokenizer.json"))


def write_models():
    """Models, the state of two runs, and new patients with their slide cache."""
    train, new, generator = Path("train"), Path("new"), np.random.default_rng(0)
    write_encoders(train / "encoder", Path("text_encoder"))
    shutil.copytree(train / "encoder", new / "encoder")
    patients = write_tables(train, 180, seed=1)
    shutil.copytree(train, FILES / "training", ignore=shutil.ignore_patterns("encoder"))
    tables.write_cnv(train / "cnv.txt.gz", patients, generator)
    write_slides(train, patients[:32], seed=0)
    patients = write_tables(new, 8, seed=2)
    tables.write_cnv(new / "cnv.txt.gz", patients[:4], generator)
    results = write_slides(new, patients[:2], seed=100)
    results[["modality", "slide", "patient_id", "detail"]].to_csv(new / "prepared.csv", index=False)
    save_yaml(new / "study.yaml", study_of(dict.fromkeys(results.modality, "linear")))
    unwanted = shutil.ignore_patterns("labels.csv", "slides.csv", ".*")
    shutil.copytree(new, FILES / "patients", ignore=unwanted)

    for name, study in trained_studies().items():
        sources = {"modalities": {modality: SOURCES[modality] for modality in study["modalities"]}}
        data = save_yaml(train / "data.yaml", {"labels": LABELS, **sources})
        run, kept = Path("runs", name), FILES / "models" / name
        simulate(study, data, run)
        shutil.copytree(run / "model", kept / "model")
        data = save_yaml(FILES / "patients" / f"{name}.yaml", sources)
        mmsub.predict(kept, data).to_csv(kept / "predictions.csv", index=False)
        if name in ("weighted_logits", "private_linear", "mlp"):
            shutil.copytree(run / "state", kept / "state")
            shutil.copy(run / "run.json", kept)
            # As in the model folder, but with the seed.
            save_yaml(kept / "study.yaml", mmsub.load_study(study).model_dump(mode="json"))
    save_yaml(
        FILES / "training" / "data.yaml",
        {"labels": LABELS, "modalities": {name: SOURCES[name] for name in TABLES}},
    )


def run_parties():
    command = str(Path(sys.executable).with_name("mmsub"))
    address = Coordinator("coordinator").invitation.address
    parties = [["server", "run", "--listen", address, "--folder", "coordinator"]]
    parties += [["client", "run", "--folder", name] for name in SITES]
    direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    processes = [subprocess.Popen([command, *party], env=direct) for party in parties]
    try:
        assert not any(process.wait(180) for process in processes)
    finally:
        for process in processes:
            process.terminate()


def write_deployment():
    """A coordinator's folder and one hospital's, after a private training on real sockets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    linear = {"kind": "linear", "private_steps": 4}
    study = study_of(dict.fromkeys(TABLES, linear), name="pinned", privacy={"epsilon": 5})
    coordinator = Coordinator.init("coordinator", study, address=address)
    patients = write_tables(Path("data"), 180, seed=1)
    for name in (*SITES, "west"):
        own = patients[patients.hospital == name.replace("west", "east")]
        own.to_csv(f"data/{name}.csv", index=False)
        labels = {"path": f"{name}.csv", "column": "subtype"}
        sources = {modality: SOURCES[modality] for modality in TABLES}
        data = save_yaml(Path("data", f"{name}.yaml"), {"labels": labels, "modalities": sources})
        write_keys(Path(name))
        hospital = Hospital.init(name, coordinator.invitation_file, name=name, data=data)
        coordinator.add(hospital.card_file)
    coordinator.revoke("west")
    fingerprint = coordinator.propose().fingerprint
    for hospital in map(Hospital, SITES):
        hospital.approve(hospital.review(coordinator.agreement_file), fingerprint)
    run_parties()

    kept = FILES / "deployment"
    for party in ("coordinator", "north"):
        for pattern in ("*.json", "*.yaml", "runs/*.json", "logbook/*.json*", "finished/*"):
            for path in Path(party).glob(pattern):
                (kept / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, kept / path)
    north = Hospital("north")
    shutil.copytree(north.results / "model", kept / north.results / "model")
    shutil.copy("west/card.json", kept / "revoked_card.json")
    others = shutil.ignore_patterns("labels.csv", "south.*", "east.*", "west.*")
    shutil.copytree("data", kept / "data", ignore=others)
    mmsub.predict(north.results, "data/north.yaml")[:8].to_csv(
        kept / "predictions.csv", index=False
    )


def write_studies():
    """Studies as users write them, each with the agreement that the release makes of it."""
    from mmsub.deployment.papers import Proposal

    kept, configs = FILES / "studies", Path(mmsub.__file__).parents[1] / "configs"
    kept.mkdir()
    for name in ("tcga_brca", "paper"):
        shutil.copy(configs / f"{name}.yaml", kept)
    models = {
        "cnv": ("linear", "snn"),
        "clinical": ("mlp", "text"),
        "table": ("linear",),
        "image": ("patches", "attention", "backbone"),
        "graph": ("pna",),
    }
    for modality, kinds in models.items():
        section = TABLES.get(modality, {})
        for kind in kinds:
            study = {"classes": ["a", "b"], "modalities": {modality: {**section, "model": kind}}}
            save_yaml(kept / f"{modality}_{kind}.yaml", study)
    for kind in FUSIONS:
        study = {"classes": ["a", "b"], "modalities": {"table": {}}, "fusion": kind}
        save_yaml(kept / f"{kind}.yaml", study)
    base, fingerprints = Coordinator(FILES / "deployment" / "coordinator").agreement, {}
    for path in sorted(kept.glob("*.yaml")):
        agreement = type(base)(study=mmsub.load_study(path), sites=base.sites, nonce=base.nonce)
        Proposal(agreement=agreement).save(kept / f"{path.stem}.agreement.json")
        fingerprints[path.stem] = agreement.fingerprint
    save_json(kept / "fingerprints.json", fingerprints)


if __name__ == "__main__":
    parts = {"models": write_models, "deployment": write_deployment, "studies": write_studies}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            parts[part]()
