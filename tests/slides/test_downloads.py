import pytest

from mmsub._util.errors import MmsubError
from mmsub.slides.weights import encoder_folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository with the files in `published`. `fetched` lists each request for files."""
    published, fetched = ["config.json", "pytorch_model.bin"], []

    def snapshot_download(repository, allow_patterns, local_files_only):
        if not local_files_only:
            fetched.append(repository)
            for path in (tmp_path / name for name in published):
                if any(map(path.match, allow_patterns)):
                    path.touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return published, fetched


def test_safetensors_are_fetched_once_and_the_pickle_beside_them_never(hub, tmp_path):
    hub[0].append("model.safetensors")
    assert encoder_folder("phikon-v2") == encoder_folder("phikon-v2") == tmp_path
    assert hub[1] == ["owkin/phikon-v2"]
    assert not (tmp_path / "pytorch_model.bin").exists()


def test_a_lone_pickle_is_fetched_for_the_user_to_convert(hub):
    with pytest.raises(MmsubError, match=r"mmsub convert .*pytorch_model\.bin"):
        encoder_folder("uni")
