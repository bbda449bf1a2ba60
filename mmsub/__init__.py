"""Federated multimodal cancer subtyping. Research software, not a medical device."""

import os
from typing import TYPE_CHECKING

from mmsub._util.errors import MmsubError
from mmsub._util.lazy import lazy_names
from mmsub._version import __version__

# torch reads this when it loads. By default its idle threads spin a hundred times as long, which
# gains nothing alone, and makes training many times slower beside any other work on the same cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# tiatoolbox imports albumentations, which would ask a server whether it is up to date.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from mmsub.drafting.cbioportal import fetch
    from mmsub.drafting.draft import init
    from mmsub.estimator import SubtypeClassifier, read_features
    from mmsub.explanation.cohort import explain
    from mmsub.explanation.patients import patient_pages
    from mmsub.jobs.validate.local import validate
    from mmsub.slides.prepare import prepare_slides
    from mmsub.slides.weights import convert_weights
    from mmsub.study import Study, load_study
    from mmsub.trained.checking import check
    from mmsub.trained.model_folder import load_model
    from mmsub.trained.prediction import predict
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Study": "study",
            "SubtypeClassifier": "estimator",
            "check": "trained.checking",
            "convert_weights": "slides.weights",
            "explain": "explanation",
            "fetch": "drafting.cbioportal",
            "init": "drafting",
            "load_model": "trained.model_folder",
            "load_study": "study",
            "patient_pages": "explanation.patients",
            "predict": "trained.prediction",
            "prepare_slides": "slides.prepare",
            "read_features": "estimator",
            "validate": "jobs.validate.local",
        },
    )

__all__ = [
    "MmsubError",
    "Study",
    "SubtypeClassifier",
    "__version__",
    "check",
    "convert_weights",
    "explain",
    "fetch",
    "init",
    "load_model",
    "load_study",
    "patient_pages",
    "predict",
    "prepare_slides",
    "read_features",
    "validate",
]
