"""A pretrained text encoder's files. Sites hold them, so a coordinator needs no transformers."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from mmsub._util.arrays import Array, Arrays, Shapes
from mmsub._util.errors import MmsubError
from mmsub._util.hub import REPOSITORY, download
from mmsub.federation.question import Question, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.study import Study

_ARCHITECTURES = ("bert", "roberta", "xlm-roberta")
_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_MAX_DESCRIPTION_BYTES = 32 << 20
_DIGEST_BYTES = 32


def check_architecture(config: Mapping[str, Any]) -> None:
    if (found := config.get("model_type")) not in _ARCHITECTURES:
        raise MmsubError(
            f"The text model is a {found}. Choose one of: {', '.join(_ARCHITECTURES)}."
        )


def pretrained_folder(name: str, folder: Path | None) -> Path:
    """The `folder` that a site's data file names, or else the Hub's repository `name`.

    The coordinator wrote `name`, so it is never looked up on the site's disk.
    """
    folder = folder or _from_hub(name)
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise MmsubError(
            f"{folder} lacks {', '.join(missing)}. Save the model and its tokenizer there with "
            "transformers: pickled weights are not loaded."
        )
    return folder


def _from_hub(name: str) -> Path:
    """The architecture is checked before its weights are fetched."""
    if not REPOSITORY.fullmatch(name):
        raise MmsubError(
            f"pretrained: {name!r} is no repository of the Hugging Face Hub. For a copy of your "
            "own, name its folder as weights in the data file."
        )
    check_architecture(json.loads((download(name, _FILES[:1]) / _FILES[0]).read_bytes()))
    return download(name, _FILES)


def own_description(site: Site, modality: str) -> bytes:
    """The site's config and tokenizer as JSON."""
    model: Any = site.study.modalities[modality].model
    return _description(pretrained_folder(model.pretrained, site.inputs(modality).weights))


@cache
def _description(folder: Path) -> bytes:
    parts = {
        name: json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer")
    }
    # A config may record the path that it was saved from.
    parts["config"].pop("_name_or_path", None)
    return json.dumps(parts).encode()


class EncoderDescription(Question):
    """The description followed by its hash: their length, and their first `length` bytes."""

    reads_patients = False

    modality: str
    length: int = Field(ge=0, le=_MAX_DESCRIPTION_BYTES)

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), None)]

    def check(self, terms: Terms) -> None:
        model = terms.study.modalities[self.modality].model
        terms.require(hasattr(model, "pretrained"), "a text encoder for this modality")

    def shapes(self, study: Study) -> Shapes:
        return {"sites": (), "kibibytes": (), "bytes": (self.length,)}

    def answer(self, site: Site) -> Arrays:
        content = own_description(site, self.modality)
        content += hashlib.sha256(content).digest()
        return {
            "sites": np.array(1),
            "kibibytes": np.array(len(content) / 1024),
            "bytes": np.frombuffer(content[: self.length].ljust(self.length), np.uint8),
        }


def agree_on_description(modality: str) -> Steps[Array]:
    """The mean of the sites' descriptions matches its own hash only if they are all the same."""
    total = yield from ask(EncoderDescription(modality=modality, length=0))
    length = min(round(1024 * total["kibibytes"] / total["sites"]), _MAX_DESCRIPTION_BYTES)
    total = yield from ask(EncoderDescription(modality=modality, length=length))
    mean = np.rint(total["bytes"] / total["sites"]).astype(np.uint8)
    content, digest = mean[:-_DIGEST_BYTES], mean[-_DIGEST_BYTES:]
    if hashlib.sha256(content.data).digest() != digest.tobytes():
        raise MmsubError(
            f"The sites' copies of the {modality} model's config or tokenizer differ, or are over "
            f"{_MAX_DESCRIPTION_BYTES >> 20} MB. Give every site the same BERT or RoBERTa."
        )
    return content
