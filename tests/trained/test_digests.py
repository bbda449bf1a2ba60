import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.jobs.train.stages import write_results
from mmsub.trained.model_folder import load_model
from mmsub.trained.run_state import load_earlier
from tests.support import make_cohort, make_study, run

STUDY = make_study()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    write_results(run(STUDY, make_cohort()), folder)
    return folder


def digests(earlier):
    return {n: (m.final.digest, m.held_out.digest, m.summary) for n, m in earlier.models.items()}


def test_a_flipped_bit_in_any_file_is_named_or_harmless(results, tmp_path):
    folder, generator = shutil.copytree(results, tmp_path / "copy"), random.Random(0)
    expected = digests(load_earlier(folder, STUDY))
    paths = sorted(p for p in folder.glob("*/**/*") if p.suffix in (".json", ".safetensors"))
    assert {"model.json", "state.json", "fusion.safetensors"} <= {path.name for path in paths}
    for path in paths:
        whole, refused = path.read_bytes(), 0
        for _ in range(10):
            content = bytearray(whole)
            content[generator.randrange(len(whole))] ^= 1 << generator.randrange(8)
            path.write_bytes(content)
            try:
                # JSON has spaces, and more than one way to write a number.
                assert digests(load_earlier(folder, STUDY)) == expected
                assert path.suffix == ".json"
            except MmsubError as error:
                refused += f"{path} is damaged" in str(error)
        path.write_bytes(whole)
        assert refused >= (9 if path.suffix == ".json" else 10)


def test_the_model_card_may_be_edited(results, tmp_path):
    folder = shutil.copytree(results / "model", tmp_path / "model")
    (folder / "MODEL_CARD.md").write_text("Our own words.")
    assert load_model(folder).card == "Our own words."


def test_a_model_is_on_disk_before_it_has_its_name(results, tmp_path, monkeypatch):
    model, folder, synced = load_model(results), tmp_path / "new" / "model", {}
    monkeypatch.setattr(os, "fsync", lambda f: synced.update({os.fstat(f).st_ino: folder.exists()}))
    model.save(folder)
    assert not any(synced[path.stat().st_ino] for path in (folder, *folder.rglob("*")))
    assert all(synced[parent.stat().st_ino] for parent in folder.parents[:2])


def test_a_full_disk_keeps_its_error_number_so_that_a_site_can_tell():
    with pytest.raises(OSError) as caught:
        ArrayBundle({"weights": [1.0]}).save(Path("/dev/full"))
    assert caught.value.errno == errno.ENOSPC
