"""Which device a site has asked for. Finding that out needs no torch."""

import os
import re

from mmsub._util.errors import MmsubError

# `--device` sets it, so that it reaches worker processes too.
VARIABLE = "MMSUB_DEVICE"


def device_name(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise MmsubError(
            f"{text!r} is not a device. Write auto, cpu, cuda, or cuda:1 for the second GPU."
        )
    return name


def chosen_device(in_files: str) -> str:
    """The command line overrules the data file, which overrules the study."""
    return device_name(os.environ.get(VARIABLE) or in_files)
