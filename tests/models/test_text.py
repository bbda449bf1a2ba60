import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.assessment.metrics import score
from mmsub.jobs.train.plan import plan_privacy
from mmsub.models.text import record_text
from mmsub.networks.torch.weights import restore
from mmsub.trained.model_folder import load_model
from tests.support import fused_probabilities, run

transformers = pytest.importorskip("transformers")

WORDS = [
    "[UNK]",
    "[PAD]",
    ":",
    ";",
    "er",
    "pr",
    "her2",
    "status",
    "grade",
    "age",
    "positive",
    "negative",
    "g1",
    "g2",
    "g3",
]


def write_encoder(folder, architecture, positions=64):
    import torch
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=positions,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    encoder = transformers.AutoModel.from_config(config)
    encoder.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return encoder


def with_encoder(synthetic, folder, **settings):
    """The study, and a cohort whose data file names `folder` as its weights."""
    study, cohort = synthetic("clinical", {"kind": "text", **settings})
    inputs = replace(cohort.inputs["clinical"], weights=folder)
    return study, replace(cohort, inputs={"clinical": inputs})


def test_a_record_becomes_its_known_fields():
    record = {"age": 61.0, "er_status": "Positive", "rare": 3}
    assert record_text(record, ["er_status", "grade", "age"]) == "er status: Positive; age: 61"


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_fine_tuned_encoder_predicts_without_the_pretrained_files(
    synthetic, tmp_path, architecture
):
    folder = tmp_path / "encoder"
    pretrained = write_encoder(folder, architecture)
    study, cohort = with_encoder(synthetic, folder, rounds=8, patience=None, learning_rate=0.01)
    run(study, cohort).model.save(tmp_path / "model")
    shutil.rmtree(folder)

    loaded = load_model(tmp_path)
    probabilities = fused_probabilities(loaded, cohort)
    assert score(cohort.labels, probabilities, study.classes)["macro_auc"] > 0.75
    shortest = np.argmin([len(record) for record in cohort.inputs["clinical"].details])
    alone = fused_probabilities(loaded, cohort.select(np.arange(len(cohort)) == shortest))
    np.testing.assert_allclose(alone[0], probabilities[shortest], atol=1e-5)

    fitted = loaded.modalities["clinical"]
    examples = study.modalities["clinical"].model.examples(fitted, cohort.inputs["clinical"], study)
    words = restore(examples, fitted["weights"]).encoder.embeddings.word_embeddings.weight
    np.testing.assert_allclose(
        words.detach(), pretrained.embeddings.word_embeddings.weight.detach(), atol=1e-6
    )


def test_pickled_weights_are_not_loaded(synthetic, tmp_path, caplog):
    write_encoder(tmp_path, "bert")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(MmsubError):
        run(*with_encoder(synthetic, tmp_path))
    assert "pickled weights are not loaded" in caplog.text


def test_code_that_a_config_names_is_not_run(synthetic, tmp_path):
    write_encoder(tmp_path, "bert")
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome = run(*with_encoder(synthetic, tmp_path, rounds=1))
    assert len(outcome.models["clinical"].summary["curve"]) == 1


def test_a_record_too_long_for_the_encoder_is_not_cut_silently(synthetic, tmp_path, caplog):
    write_encoder(tmp_path, "bert", positions=10)
    with pytest.raises(MmsubError):
        run(*with_encoder(synthetic, tmp_path))
    assert "the encoder reads 8" in caplog.text


@pytest.mark.parametrize("relative", [False, True])
def test_a_study_cannot_name_a_folder_at_a_site(synthetic, tmp_path, monkeypatch, caplog, relative):
    write_encoder(tmp_path / "private", "bert")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    name = "private" if relative else str(tmp_path / "private")
    with pytest.raises(MmsubError):
        run(*synthetic("clinical", {"kind": "text", "pretrained": name, "rounds": 1}))
    assert "as weights in the data file" in caplog.text


def test_differential_privacy_is_refused(synthetic):
    study, _ = synthetic("clinical", "text", **{"privacy.epsilon": 8})
    with pytest.raises(MmsubError, match="too large for differential privacy"):
        plan_privacy(study, ["clinical"])
