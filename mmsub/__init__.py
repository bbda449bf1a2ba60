"""Federated multimodal cancer subtyping. Research software, not a medical device."""

import os
from typing import TYPE_CHECKING

from mmsub._lazy import lazy_names
from mmsub._version import __version__
from mmsub.errors import MmsubError

# torch reads this when it loads. By default its idle threads spin a hundred times as long, which
# gains nothing alone, and makes training many times slower beside any other work on the same cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

if TYPE_CHECKING:
    from mmsub.checking import check
    from mmsub.drafting import init
    from mmsub.explanation import explain
    from mmsub.fetching import fetch
    from mmsub.model_folder import load_model
    from mmsub.prediction import predict
    from mmsub.slides.prepare import prepare_slides
    from mmsub.study import Study, load_study
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Study": "study",
            "check": "checking",
            "explain": "explanation",
            "fetch": "fetching",
            "init": "drafting",
            "load_model": "model_folder",
            "load_study": "study",
            "predict": "prediction",
            "prepare_slides": "slides.prepare",
        },
    )

__all__ = [
    "MmsubError",
    "Study",
    "__version__",
    "check",
    "explain",
    "fetch",
    "init",
    "load_model",
    "load_study",
    "predict",
    "prepare_slides",
]
