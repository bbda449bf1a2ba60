import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from mmsub._util.errors import MmsubError
from mmsub.slides.backbone import Backbone, FrozenBackbone
from mmsub.slides.reader import Slide
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import encoder_folder, weights_digest

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def downloaded(encoder):
    try:
        return encoder_folder(encoder)
    except MmsubError:
        pytest.skip(f"needs {encoder} from the Hugging Face Hub")


def compare(slide, backbone, reference, resize, crop):
    """Against the paper's steps, as torchvision does them."""
    steps = transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(*IMAGENET)])
    with Slide(slide[0]) as opened, torch.inference_mode():
        pixels = np.stack([opened.read_patch(slide[1], backbone.resize, backbone.crop)])
        image = Image.fromarray(opened.read(*slide[1][:2], (512, 512), 1))
        expected = reference(prepare(image)[None])
        torch.testing.assert_close(
            backbone.eval()(torch.from_numpy(pixels)), expected, atol=2e-3, rtol=1e-3
        )
    quick = torch.from_numpy(FrozenBackbone(backbone, "cpu")(pixels))
    assert torch.cosine_similarity(quick, expected) >= 0.999


def test_inception_is_torchvisions_with_the_papers_steps(slide):
    from safetensors.torch import load_file
    from torchvision.models import Inception3

    reference = Inception3(aux_logits=False, transform_input=True, init_weights=False).eval()
    reference.load_state_dict(load_file(downloaded("inception_v3") / "model.safetensors"), False)
    reference.fc = torch.nn.Identity()
    compare(slide, Backbone(PatchSettings()), reference, 342, 299)


def test_dinov2_gives_its_class_token(slide):
    transformers = pytest.importorskip("transformers")
    model = transformers.Dinov2Model.from_pretrained(downloaded("dinov2"))
    backbone = Backbone(PatchSettings(encoder="dinov2"))
    compare(slide, backbone, lambda images: model(images).last_hidden_state[:, 0], 256, 224)


@pytest.fixture
def own_encoder(tmp_path):
    """A small transformer that, like several pathology models, needs options to be built."""
    torch.manual_seed(0)
    options = {"depth": 1, "init_values": 0.1, "mlp_layer": timm.layers.SwiGLUPacked}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **options).eval()
    model.pretrained_cfg |= {"mean": IMAGENET[0], "std": IMAGENET[1], "crop_pct": 1.0}
    (tmp_path / "own").mkdir()
    timm.models._hub.save_for_hf(model, tmp_path / "own", safe_serialization=True)
    options["mlp_layer"] = "SwiGLUPacked"
    return model, PatchSettings(encoder=str(tmp_path / "own"), encoder_options=options)


def test_a_timm_encoder_loads_from_a_folder(slide, own_encoder):
    model, settings = own_encoder
    compare(slide, Backbone(settings), model, 224, 224)
    with pytest.raises(MmsubError, match="encoder_options"):
        Backbone(PatchSettings(encoder=settings.encoder))


def test_the_digest_follows_the_weights_and_not_their_place(tmp_path, own_encoder):
    copy, named = shutil.copytree(tmp_path / "own", tmp_path / "copy"), PatchSettings(encoder="a/b")
    digest = weights_digest(own_encoder[1], None)
    assert weights_digest(named, copy) == digest
    (copy / "model.safetensors").write_bytes(b"others")
    assert weights_digest(named, copy) != digest
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(MmsubError, match="pickled encoders are not loaded"):
        weights_digest(named, copy)


def test_an_unknown_encoder_is_named():
    with pytest.raises(MmsubError, match="Unknown encoder 'inceptoin'"):
        encoder_folder("inceptoin")
