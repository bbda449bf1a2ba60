"""Where a site's machine would run a study's networks."""

from pathlib import Path
from typing import NamedTuple

from mmsub._util.device_names import chosen_device
from mmsub._util.errors import MmsubError
from mmsub._util.extras import require_extras
from mmsub.data.data_file import load_data
from mmsub.study import Study


class Device(NamedTuple):
    """`by_default` says that the CPU was not asked for, and is all there is."""

    text: str
    is_gpu: bool = False
    by_default: bool = False


def find_device(study: Study, data_file: Path) -> Device:
    """Raises if a GPU is asked for and there is none."""
    if not study.uses_networks:
        return Device("The study needs no GPU.")
    wanted = chosen_device(load_data(data_file, study).device or study.device)
    if wanted == "cpu":
        return Device("The networks are set to run on the CPU.")
    require_extras("This study", "networks")
    import torch

    from mmsub._util.devices import pick_device

    if (device := pick_device(wanted)).type == "cuda":
        return Device(f"The networks run on {device}: {torch.cuda.get_device_name(device)}.", True)
    return Device(
        "NO GPU was found, so the networks run on the CPU, slowly. Install an NVIDIA driver and a "
        "CUDA build of torch to use one.",
        by_default=True,
    )


def check_device(study: Study, data_file: Path, *, approved_with_gpu: bool) -> None:
    if find_device(study, data_file).by_default and approved_with_gpu:
        raise MmsubError(
            "The study was approved with a GPU, and this process finds none. Check `nvidia-smi` "
            "and restart the node, or write `device: cpu` in the data file."
        )
