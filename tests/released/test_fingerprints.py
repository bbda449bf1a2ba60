"""A fingerprint hashes every field of a study and of its plug-ins, in order and with defaults."""

import json
from pathlib import Path

import pytest
import yaml

import mmsub
from mmsub_server.coordinator import Coordinator

STUDIES = Path(__file__).parent / "files" / "studies"
FINGERPRINTS = json.loads((STUDIES / "fingerprints.json").read_bytes())


@pytest.mark.parametrize("form", ["stored", "written"])
@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_study_has_the_fingerprint_that_it_had(name, form, released):
    """A stored study states every key. One as its author wrote it also depends on the defaults."""
    folder = released("deployment/coordinator")
    proposal = json.loads((STUDIES / f"{name}.agreement.json").read_bytes())
    if form == "written":
        proposal["agreement"]["study"] = yaml.safe_load((STUDIES / f"{name}.yaml").read_bytes())
    # Whether another version's agreement opens is a matter for the deployment's tests.
    proposal["mmsub"] = mmsub.__version__
    (folder / "agreement.json").write_text(json.dumps(proposal))
    assert FINGERPRINTS[name] in str(Coordinator(folder).status())
