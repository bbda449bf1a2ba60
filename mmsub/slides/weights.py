"""Finding pretrained weights, in a folder or on the Hugging Face Hub, without importing torch."""

import hashlib
import shlex
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.extras import require_extras
from mmsub.slides.settings import TEXTURE_ENCODER, GraphSettings, PatchSettings, SlideSettings

PAPER_ENCODERS = {
    "inception_v3": "timm/inception_v3.tv_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
    "dinov2": "facebook/dinov2-small",
}
TIATOOLBOX_MODELS = {"hovernet": "hovernet_fast-pannuke", "bcss": "fcn_resnet50_unet-bcss"}
_TIATOOLBOX_REPOSITORY = "TIACentre/TIAToolbox_pretrained_weights"
_ENCODER_FILES = ("config.json", "preprocessor_config.json", "model*.safetensors*")
_CONVERSION = (
    "import sys, torch; from safetensors.torch import save_file; "
    'state = torch.load(sys.argv[1], map_location="cpu", weights_only=True); '
    "save_file({name: tensor.contiguous() for name, tensor in state.items()}, sys.argv[2])"
)


def encoder_folder(encoder: str, folder: Path | None = None) -> Path:
    """The folder with the encoder's `config.json` and safetensors. `folder` is a local copy."""
    if folder is None and Path(encoder).expanduser().is_dir() and encoder not in PAPER_ENCODERS:
        folder = Path(encoder).expanduser()
    if folder is None:
        name = PAPER_ENCODERS.get(encoder, encoder).removeprefix("hf-hub:").removeprefix("hf_hub:")
        repository = name if "/" in name else _timm_repository(name)
        folder = _download(repository, _ENCODER_FILES, needs="model*.safetensors")
    if not ((folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))):
        raise MmsubError(
            f"{folder} lacks config.json or model.safetensors. Name a folder saved by timm or "
            "transformers in the safetensors format: pickled encoders are not loaded."
        )
    return folder


def tiatoolbox_weights(model: str, folder: Path | None = None) -> Path:
    """The safetensors file of `hovernet` or `bcss`.

    tiatoolbox publishes pickles, which mmsub never opens. The user converts each one, once.
    """
    name = TIATOOLBOX_MODELS[model]
    folder = folder or _download(_TIATOOLBOX_REPOSITORY, (f"{name}.pth",), needs=f"{name}.pth")
    converted, published = folder / f"{name}.safetensors", folder / f"{name}.pth"
    if converted.is_file():
        return converted
    if not published.is_file():
        raise MmsubError(f"{folder} has no {name}.pth. Copy it from {_TIATOOLBOX_REPOSITORY}.")
    command = shlex.join(["python", "-c", _CONVERSION, str(published), str(converted)])
    raise MmsubError(
        f"{published} is a pickle, and mmsub opens none. If you trust it, convert it once with "
        f"this command, and start again:\n{command}"
    )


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


def _timm_repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"
    import timm

    defaults = timm.get_pretrained_cfg(name)
    if defaults is None or not defaults.hf_hub_id:
        raise MmsubError(
            f"Unknown encoder {name!r}. Use {', '.join(PAPER_ENCODERS)}, {TEXTURE_ENCODER}, a "
            "timm model's name, a Hugging Face repository as OWNER/NAME, or a folder."
        )
    return defaults.hf_hub_id


def _download(repository: str, patterns: tuple[str, ...], *, needs: str) -> Path:
    """A copy that is already here is used as it is, so that the Hub is contacted only once."""
    from huggingface_hub import snapshot_download

    for offline in (True, False):
        try:
            folder = snapshot_download(
                repository, allow_patterns=list(patterns), local_files_only=offline
            )
            if any(Path(folder).glob(needs)):
                return Path(folder)
            cause = f"it has no {needs}"
        except Exception as error:
            cause = type(error).__name__
    raise MmsubError(
        f"Cannot download {repository} from the Hugging Face Hub ({cause}). Check the name, the "
        "network and, for a gated model, HF_TOKEN. Or copy its files to a folder, and name that "
        "as weights in the data file."
    )
