"""The optional libraries, and how to install them."""

from importlib.util import find_spec

from mmsub._util.errors import MmsubError

_MODULES = {
    "networks": ("torch", "torch_geometric", "opacus", "captum"),
    "slides": (
        "openslide",
        "cv2",
        "numba",
        "skimage",
        "tifffile",
        "imagecodecs",
        "timm",
        "pydicom",
        "simplejpeg",
    ),
    "tiatoolbox": ("tiatoolbox",),
    "text": ("transformers",),
    "dask": ("distributed",),
}


def require_extras(what: str, *extras: str) -> None:
    """Stop, with the command that mends it, if `what` needs libraries that are not installed."""
    missing = [extra for extra in extras if not all(map(find_spec, _MODULES[extra]))]
    if missing:
        raise MmsubError(
            f"{what} needs libraries that are not installed. In mmsub's folder, run: "
            f"uv pip install -e '.[{','.join(missing)}]'"
        )
