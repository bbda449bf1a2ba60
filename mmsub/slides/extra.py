"""The libraries that only slide files need."""

from importlib.util import find_spec

from mmsub.errors import MmsubError

_MODULES = ("openslide", "cv2", "numba", "skimage", "tifffile", "imagecodecs", "timm", "tiatoolbox")


def require_slides_extra() -> None:
    missing = [name for name in _MODULES if find_spec(name) is None]
    if missing:
        raise MmsubError(
            f"Slide files need libraries that are not installed ({', '.join(missing)}). "
            "In mmsub's folder, run: pip install '.[slides]'"
        )
