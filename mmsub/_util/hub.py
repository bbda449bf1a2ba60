"""Downloads from the Hugging Face Hub."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from mmsub._util.errors import MmsubError

REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def download(repository: str, *choices: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """A folder with the first of `choices` that the repository has in full.

    Each choice, like `optional`, is a list of file patterns. A copy that is already here is used
    as it is, so that the Hub is contacted only once.
    """
    from huggingface_hub import snapshot_download

    for patterns, offline in itertools.product(choices, (True, False)):
        try:
            folder = snapshot_download(
                repository, allow_patterns=[*patterns, *optional], local_files_only=offline
            )
        except Exception as error:
            cause = type(error).__name__
            continue
        missing = [pattern for pattern in patterns if not any(Path(folder).glob(pattern))]
        if not missing:
            return Path(folder)
        cause = f"it has no {missing[0]}"
    raise MmsubError(
        f"Cannot download {repository} from the Hugging Face Hub ({cause}). Check the name, the "
        "network and, for a gated model, HF_TOKEN. Or copy its files to a folder, and name that "
        "as weights in the data file."
    )
