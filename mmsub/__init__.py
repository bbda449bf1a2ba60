"""Federated multimodal cancer subtyping. Research software, not a medical device."""

import importlib
from typing import TYPE_CHECKING, Any

from mmsub._version import __version__
from mmsub.errors import MmsubError

if TYPE_CHECKING:
    from mmsub.model_folder import load_model
    from mmsub.prediction import predict
    from mmsub.study import Study, load_study

# Imported on first use, so that `mmsub --help` is instant.
_MODULES = {
    "Study": "study",
    "load_model": "model_folder",
    "load_study": "study",
    "predict": "prediction",
}

__all__ = ["MmsubError", "Study", "__version__", "load_model", "load_study", "predict"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mmsub' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mmsub.{_MODULES[name]}"), name)
