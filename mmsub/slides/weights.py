"""Finding pretrained weights, in a folder or on the Hugging Face Hub, and converting pickles."""

import hashlib
import re
import shlex
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.extras import require_extras
from mmsub._util.files import check_outputs, replacing
from mmsub._util.hub import REPOSITORY, download
from mmsub.slides.encoders import PAPER_ENCODERS, PATHOLOGY_ENCODERS, TEXTURE_ENCODER
from mmsub.slides.settings import GraphSettings, PatchSettings, SlideSettings

TIATOOLBOX_MODELS = {"hovernet": "hovernet_fast-pannuke", "bcss": "fcn_resnet50_unet-bcss"}
SAFETENSORS = "model*.safetensors"
_PICKLE = "pytorch_model.bin"
_TIATOOLBOX_REPOSITORY = "TIACentre/TIAToolbox_pretrained_weights"
_ENCODER_FILES = ("config.json", "preprocessor_config.json", f"{SAFETENSORS}*")


def encoder_folder(encoder: str, folder: Path | None = None) -> Path:
    """The folder with the encoder's `config.json` and safetensors.

    `folder` is a local copy. Only a site's data file can name one: `encoder` comes from a study,
    which someone else may have written, so it is never looked for on the disk.
    """
    if encoder.lower() in ("conch", "mahmoodlab/conch"):
        raise MmsubError(
            "Only its authors' package can build CONCH. Encode the slides with TRIDENT or STAMP, "
            "and name that folder as features in the data file."
        )
    # The pickle is fetched only where no safetensors are published, for the user to convert.
    choices = ["config.json", SAFETENSORS], ["config.json", _PICKLE]
    folder = folder or download(_repository(encoder), *choices, optional=_ENCODER_FILES)
    if not any(folder.glob(SAFETENSORS)) and (folder / _PICKLE).is_file():
        raise _needs_converting(folder / _PICKLE)
    if not ((folder / "config.json").is_file() and any(folder.glob(SAFETENSORS))):
        raise MmsubError(
            f"{folder} lacks config.json or model.safetensors. Name a folder saved by timm or "
            "transformers. `mmsub convert` turns pickled weights into safetensors."
        )
    return folder


def tiatoolbox_weights(model: str, folder: Path | None = None) -> Path:
    """The safetensors file of `hovernet` or `bcss`, which tiatoolbox publishes as pickles."""
    name = f"{TIATOOLBOX_MODELS[model]}.pth"
    published = (folder or download(_TIATOOLBOX_REPOSITORY, [name])) / name
    if _converted(published).is_file():
        return _converted(published)
    if not published.is_file():
        raise MmsubError(f"{folder} has no {name}. Copy it from {_TIATOOLBOX_REPOSITORY}.")
    raise _needs_converting(published)


def convert_weights(
    path: Path | str, out: Path | str | None = None, *, overwrite: bool = False
) -> Path:
    """Save the tensors of a file from `torch.save` as safetensors, and return where.

    By default that is beside it, under the name that `mmsub slides` looks for. The file is read
    with torch's weights-only loader, which refuses anything but tensors and plain containers.
    """
    require_extras("Converting weights", "networks")
    import torch
    from safetensors.torch import save_file

    path = Path(path)
    out = Path(out) if out else _converted(path)
    if not path.is_file():
        raise MmsubError(f"{path} is not a file. Name a .bin, .pt or .pth file of weights.")
    check_outputs([out], overwrite=overwrite)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        # A training checkpoint keeps the weights under a key. HoVer-Net's authors use "desc".
        for key in ("state_dict", "model", "desc"):
            state = state[key] if isinstance(state.get(key), dict) else state
        # One at a time, into memory of its own: safetensors refuses tensors that share any.
        for name, tensor in state.items():
            state[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
    except Exception as error:
        raise MmsubError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__}), so it "
            "was not loaded. Download it again, or ask its authors for safetensors."
        ) from None
    with replacing(out) as temporary:
        save_file(state, temporary, metadata={"format": "pt"})
    return out


def weights_digest(settings: SlideSettings, folder: Path | None) -> str:
    """A hash of every weight that `settings` uses, downloading what is missing. Empty if none."""
    paths: Iterable[Path] = ()
    if isinstance(settings, GraphSettings):
        used = [name for name in (settings.tissue, settings.detector) if name in TIATOOLBOX_MODELS]
        if used:
            require_extras("Running HoVer-Net or BCSS", "tiatoolbox")
        paths = [tiatoolbox_weights(name, folder) for name in used]
    elif isinstance(settings, PatchSettings) and settings.encoder != TEXTURE_ENCODER:
        found = encoder_folder(settings.encoder, folder)
        paths = sorted(path for pattern in _ENCODER_FILES for path in found.glob(pattern))
    digests = b"".join(_digest(path, path.stat().st_mtime_ns) for path in paths)
    return hashlib.sha256(digests).hexdigest() if digests else ""


@cache
def _digest(path: Path, modified: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _converted(pickle: Path) -> Path:
    return pickle.with_name(f"{pickle.stem.removeprefix('pytorch_')}.safetensors")


def _needs_converting(pickle: Path) -> MmsubError:
    return MmsubError(
        f"{pickle} is a pickle, and those are not loaded unasked. If you trust it, convert it "
        f"once with this command, and start again:\n{shlex.join(['mmsub', 'convert', str(pickle)])}"
    )


def _repository(encoder: str) -> str:
    if encoder in PATHOLOGY_ENCODERS:
        return PATHOLOGY_ENCODERS[encoder].repository
    name = re.sub("^hf[-_]hub:", "", PAPER_ENCODERS.get(encoder, encoder))
    if not REPOSITORY.fullmatch(name):
        raise MmsubError(
            f"The study's encoder {encoder!r} looks like a path, and a study cannot name a folder. "
            "Name the encoder's folder as weights in the data file. The study can stay as it is."
        )
    if "/" in name:
        return name
    if "." in name:
        return f"timm/{name}"
    import timm

    defaults = timm.get_pretrained_cfg(name)
    if defaults is None or not defaults.hf_hub_id:
        known = ", ".join([*PATHOLOGY_ENCODERS, *PAPER_ENCODERS, TEXTURE_ENCODER])
        raise MmsubError(
            f"Unknown encoder {name!r}. Use {known}, a timm model's name, or a Hugging Face "
            "repository as OWNER/NAME. Or name its folder as weights in the data file."
        )
    return defaults.hf_hub_id
