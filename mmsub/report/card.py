"""The model card. It holds study-wide totals only, and names no site."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mmsub.assessment.scoring import may_memorise
from mmsub.learning.training import FeatureSchema
from mmsub.report.numbers import decimal, percent, with_interval
from mmsub.report.privacy import privacy_statement
from mmsub.slides.encoders import PAPER_ENCODERS, PATHOLOGY_ENCODERS, TEXTURE_ENCODER
from mmsub.slides.weights import TIATOOLBOX_MODELS
from mmsub.study import Study

MEMORISING = (
    "This fusion is a network, and can learn its patients by heart, so its figures may be much too "
    "hopeful. The row for a plain sum of the modalities is the safer guide, and the probabilities "
    "and prediction sets are held to it. Only mmsub evaluate measures the fusion itself."
)
_LICENCES = {
    "timm/inception_v3.tv_in1k": "Apache-2.0",
    "timm/vgg16.tv_in1k": "BSD-3-Clause",
    "facebook/dinov2-small": "Apache-2.0",
    "hovernet_fast-pannuke": "CC BY-NC-SA 4.0, so not for commercial use",
    "google-bert/bert-base-uncased": "Apache-2.0",
    "FacebookAI/roberta-base": "MIT",
    **{name: encoder.licence for name, encoder in PATHOLOGY_ENCODERS.items()},
}
_UNKNOWN_LICENCE = "Not known to mmsub. See where the weights are published."


def model_card(
    study: Study, record: Mapping[str, Any], layouts: Mapping[str, FeatureSchema]
) -> str:
    """Markdown, from the content of `run.json`."""
    private = study.privacy.epsilon is not None
    results = [
        (
            name,
            # Noisy figures come without their counts, which would disagree with the cohort's.
            *([] if private else [found["patients"]]),
            with_interval(found, "accuracy", percent),
            with_interval(found, "macro_auc", decimal),
        )
        for name, found in record["metrics"].items()
    ]
    tested = () if private else ("Patients",)
    modalities = [
        (name, study.modalities[name].model.kind, summary["patients"])
        for name, summary in record["modalities"].items()
    ]
    weights = list(_pretrained(study, layouts))
    paragraphs = [
        f"# Model card: {markdown_text(study.name)}",
        "## Intended use",
        f"Research on telling {markdown_text(', '.join(study.classes))} apart, from "
        "whichever of the "
        "modalities below a patient has. It is not a medical device, and must not guide a "
        "patient's care. It knows no other class, and gives one of these to any input.",
        f"Prediction sets aim to hold the true class for {study.coverage:.0%} of each class's "
        "patients. That, and the figures below, hold only for patients like the cohort's.",
        "## Cohort",
        f"Sites: {len(record['sites'])}{_lost(record)}. Fusion: {study.fusion.kind}."
        + (" Every count and figure on this card is noisy, for privacy." if private else ""),
        markdown_table(("Class", "Patients"), record["patients"].items()),
        markdown_table(("Modality", "Model", "Patients"), modalities),
        "## Metrics",
        f"{who_was_tested(study)} Ranges are 95% intervals.",
        *([MEMORISING] if may_memorise(study) else []),
        markdown_table(("Modalities", *tested, "Accuracy", "Macro-AUC"), results),
        "## Privacy",
        " ".join(privacy_statement(record)) + " This folder holds no patient's ID or record.",
        *(["## Public start", _prior(record["prior"])] if record["prior"] else []),
        "## Pretrained weights",
        markdown_table(("Modality", "Weights", "Licence"), weights) if weights else "None.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def recalibrated_card(card: str, record: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    """What was done goes above the card of the model that it was done to."""
    after, factors = {**record["fusion"], "sets": record["sets"]}, record["prior_factors"]
    classes = [
        (name, count, f"{factors[name]:.2f}") for name, count in after["class_counts"].items()
    ]
    results = [
        (
            name,
            with_interval(found, "accuracy", percent),
            decimal(found["calibration_error"]),
            with_interval(found["sets"], "coverage", percent),
        )
        for name, found in (("As given", before), ("Recalibrated", after))
    ]
    paragraphs = [
        "# Recalibrated for one site",
        f"`mmsub validate --recalibrate` fitted the class priors, the temperature and the sets' "
        f"thresholds to {after['patients']} patients of one cohort, and multiplied the temperature "
        f"by {record['temperature']:.2f}. A class with too few patients for a threshold of its own "
        "kept the old one, or a lower. The modality models and the fusion are unchanged. Use it "
        "only for patients like that cohort's, with the same modalities and class shares.",
        markdown_table(("Class", "Patients", "Factor on its odds"), classes),
        f"The recalibrated figures are cross-validated in {record['folds']} folds.",
        markdown_table(("Model", "Accuracy", "Calibration error", "Sets that cover"), results),
        "This fit and these counts are exact. No differential privacy covers that cohort's "
        "patients, whatever is said below. The rest of this card is about the model as given.",
        card,
    ]
    return "\n\n".join(paragraphs)


def who_was_tested(study: Study) -> str:
    if study.is_tested_in_sample:
        return (
            "The figures are in-sample, and made from the sites' totals alone. Every patient was "
            "trained on, so an estimate of each one's own pull on the models was taken out first."
        )
    return (
        "The figures are out-of-fold, and made from the sites' totals alone. The modality models "
        "did not see these patients. The fusion and the calibration were fitted on them, which "
        "flatters them."
    )


def _prior(digest: str) -> str:
    return (
        f"The training started from the model with the digest `{digest}`. This model also "
        "reflects that one's patients, and no ε on this card covers them."
    )


def _lost(record: Mapping[str, Any]) -> str:
    lost = len(record.get("lost_at_round", ()))
    return f", of which {lost} left in mid-run and had no part in the figures" if lost else ""


def _pretrained(
    study: Study, layouts: Mapping[str, FeatureSchema]
) -> Iterator[tuple[str, str, str]]:
    for name, layout in layouts.items():
        modality = study.modalities[name]
        encoder = getattr(modality, "encoder", "")
        if encoder and not layout.prepared:
            encoder = ""
            yield name, "Another tool's: the sites brought ready-made features", "That tool's"
        encoders = [encoder, getattr(modality.model, "pretrained", "")]
        used = [PAPER_ENCODERS.get(e, e) for e in encoders if e and e != TEXTURE_ENCODER]
        steps = [getattr(modality, key, "") for key in ("tissue", "detector")]
        used += [TIATOOLBOX_MODELS[step] for step in steps if step in TIATOOLBOX_MODELS]
        yield from ((name, weights, _LICENCES.get(weights, _UNKNOWN_LICENCE)) for weights in used)


class Bold(str):
    """Text that a table sets in bold."""


def markdown_table(headings: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    return f"**{markdown_text(value)}**" if isinstance(value, Bold) else markdown_text(value)


def markdown_text(value: object) -> str:
    """Names come from users, and must not become links, images or HTML."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(str(value).split()))
