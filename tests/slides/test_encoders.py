import json
import shutil

import h5py
import numpy as np
import openslide
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import SwiGLUPacked
from torchvision import transforms

from mmsub._util.errors import MmsubError
from mmsub.slides.backbone import Backbone, FrozenBackbone
from mmsub.slides.encoders import PATHOLOGY_ENCODERS
from mmsub.slides.prepare import prepare_slides
from mmsub.slides.reader import Slide
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import convert_weights, encoder_folder, weights_digest
from mmsub.study import load_study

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
        pixels = np.stack([opened.read_patch(slide[1], backbone)])
        image = Image.fromarray(opened.read(*slide[1][:2], (512, 512), 1))
        expected = reference(prepare(image)[None])
        torch.testing.assert_close(
            backbone.eval()(torch.from_numpy(pixels)), expected, atol=2e-3, rtol=1e-3
        )
    quick = torch.from_numpy(FrozenBackbone(backbone, "cpu")(pixels))
    assert torch.cosine_similarity(quick, expected) >= 0.999


def test_inception_is_torchvisions_with_the_papers_steps(slide):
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
    save_file(model.state_dict(), tmp_path / "own" / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "own" / "config.json").write_text(json.dumps(config | {"num_classes": 0}))
    options["mlp_layer"] = "SwiGLUPacked"
    return model, PatchSettings(encoder="local/own", encoder_options=options)


def test_a_timm_encoder_loads_from_a_folder(tmp_path, slide, own_encoder):
    model, settings = own_encoder
    compare(slide, Backbone(settings, tmp_path / "own"), model, 224, 224)
    with pytest.raises(MmsubError, match="encoder_options"):
        Backbone(PatchSettings(encoder=settings.encoder), tmp_path / "own")


def test_the_digest_follows_the_weights_and_not_their_place(tmp_path, own_encoder):
    copy, named = shutil.copytree(tmp_path / "own", tmp_path / "copy"), PatchSettings(encoder="a/b")
    digest = weights_digest(own_encoder[1], tmp_path / "own")
    assert weights_digest(named, copy) == digest
    (copy / "model.safetensors").write_bytes(b"others")
    assert weights_digest(named, copy) != digest
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(MmsubError, match="mmsub convert"):
        weights_digest(named, copy)


def test_an_unknown_encoder_is_named():
    with pytest.raises(MmsubError, match="Unknown encoder 'inceptoin'"):
        encoder_folder("inceptoin")


def test_only_the_hashed_weights_are_opened(tmp_path, slide, own_encoder):
    model, settings = own_encoder
    for name in ("pytorch_model.bin", "pytorch_model.pth", "model.pth", "other.safetensors"):
        (tmp_path / "own" / name).write_bytes(b"Loading this would fail.")
    compare(slide, Backbone(settings, tmp_path / "own"), model, 224, 224)


def test_a_study_cannot_name_a_folder(tmp_path, own_encoder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for encoder in (str(tmp_path / "own"), "./own", "~/own", "own"):
        with pytest.raises(MmsubError, match="folder as weights in the data file"):
            encoder_folder(encoder)
        assert encoder_folder(encoder, tmp_path / "own") == tmp_path / "own"
    for options in ({"checkpoint_path": "own"}, {"config": {"from": "/own"}}):
        with pytest.raises(ValueError, match="cannot name weights or files"):
            PatchSettings(encoder_options=options)


def test_conch_is_to_come_as_ready_features():
    with pytest.raises(MmsubError, match="as features in the data file"):
        encoder_folder("MahmoodLab/CONCH")


def test_both_spellings_of_a_small_number_share_a_cache():
    names = {PatchSettings(encoder_options={"init_values": v}).cache_name() for v in ("1e-5", 1e-5)}
    assert len(names) == 1


def test_a_pickle_of_tensors_is_converted(tmp_path):
    weights = torch.arange(6.0).view(2, 3)
    torch.save({"state_dict": {"a": weights, "tied": weights.T}}, tmp_path / "pytorch_model.bin")
    out = convert_weights(tmp_path / "pytorch_model.bin")
    assert out == tmp_path / "model.safetensors"
    torch.testing.assert_close(load_file(out), {"a": weights, "tied": weights.T})
    with pytest.raises(MmsubError, match="already exists"):
        convert_weights(tmp_path / "pytorch_model.bin")


def test_a_pickle_of_anything_else_is_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pth")
    with pytest.raises(MmsubError, match="more than named tensors"):
        convert_weights(tmp_path / "whole.pth")
    assert not (tmp_path / "whole.safetensors").exists()


def stirred(model):
    """A new network's class token all but ignores the image, so any recipe would pass."""
    torch.manual_seed(0)
    for name, values in model.named_parameters():
        if values.ndim == 2 or "proj" in name:
            values.data.normal_(0, 2 * values[0].numel() ** -0.5 if values.ndim > 1 else 0.1)
        elif "gamma" in name or "lambda" in name:
            values.data.fill_(1)
    return model.eval()


def save_timm(folder, architecture, published, **passed):
    """`published` is in the model's config.json. The authors pass the rest by hand."""
    published |= {"depth": 1, "embed_dim": 48, "num_heads": 4}
    model = stirred(timm.create_model(architecture, **{"num_classes": 0, **published, **passed}))
    # No crop_pct and a wrong normalisation, since the configurations cannot be relied on.
    defaults = {"input_size": [3, 224, 224], "mean": [0.1] * 3, "std": [0.9] * 3}
    config = {"architecture": architecture, "num_classes": 0, "model_args": published}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": defaults}))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    convert_weights(folder / "pytorch_model.bin")
    return model


def save_transformers(folder, architecture="Dinov2", **more):
    import transformers

    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = getattr(transformers, f"{architecture}Config")(**sizes, **more)
    model = stirred(transformers.AutoModel.from_config(config))
    model.save_pretrained(folder)
    return model


def steps(*first, normalisation=IMAGENET):
    return transforms.Compose([*first, transforms.ToTensor(), transforms.Normalize(*normalisation)])


def authors_recipe(name, folder):
    """A patch's side at 0.5 µm/px, its transform, and the call that gives its features."""
    bicubic = transforms.InterpolationMode.BICUBIC
    swiglu = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
    giant = {"img_size": 224, "init_values": 1e-5}
    match name:
        case "uni":
            passed = {"init_values": 1e-5, "dynamic_img_size": True}
            model = save_timm(folder, "vit_large_patch16_224", {}, **passed)
            return 256, steps(transforms.Resize(224)), model
        case "uni2-h":
            passed = {"patch_size": 14, "mlp_ratio": 2.66667 * 2, "reg_tokens": 8, **giant}
            passed |= {"no_embed_class": True, "dynamic_img_size": True, **swiglu}
            model = save_timm(folder, "vit_giant_patch14_224", {}, **passed)
            return 256, steps(transforms.Resize(224)), model
        case "virchow2":
            published = {"reg_tokens": 4, "mlp_ratio": 5.3375, "global_pool": "", **giant}
            model = save_timm(folder, "vit_huge_patch14_224", published, **swiglu)

            def embed(images):
                tokens = model(images)
                return torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=-1)

            return 224, steps(transforms.Resize(224, bicubic)), embed
        case "h-optimus-0" | "h-optimus-1":
            passed = {"init_values": 1e-5, "dynamic_img_size": False}
            model = save_timm(folder, "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, **passed)
            own = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
            return 224, steps(normalisation=own), model
        case "gigapath":
            model = save_timm(folder, "vit_giant_patch14_dinov2", {"patch_size": 16, **giant})
            return 256, steps(transforms.Resize(256, bicubic), transforms.CenterCrop(224)), model
        case "phikon-v2":
            model = save_transformers(folder, patch_size=16)
            return 224, steps(), lambda images: model(images).last_hidden_state[:, 0]
        case "midnight":
            model = save_transformers(folder, use_swiglu_ffn=True, image_size=518)

            def embed(images):
                tokens = model(images).last_hidden_state
                return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=-1)

            return 224, steps(normalisation=((0.5,) * 3,) * 2), embed


@pytest.mark.parametrize("name", PATHOLOGY_ENCODERS)
def test_a_named_encoder_follows_its_authors_recipe(name, tmp_path, slide, in_this_process):
    (tmp_path / "weights").mkdir()
    side, transform, embed = authors_recipe(name, tmp_path / "weights")
    section = {"encoder": name, "patches_per_patient": 4}
    source = {"slides": slide[0].parent, "cache": tmp_path, "weights": tmp_path / "weights"}
    study = {"classes": ["a", "b"], "modalities": {"image": section}}
    assert prepare_slides(study, {"modalities": {"image": source}}).detail.item() == "4 patches."
    with h5py.File(next(tmp_path.glob("image-*/slide.h5"))) as file:
        found, corners = torch.from_numpy(file["features"][:]), file["coords"][:]
    with openslide.OpenSlide(slide[0]) as opened, torch.inference_mode():
        patches = [opened.read_region(tuple(at), 0, (side, side)).convert("RGB") for at in corners]
        expected = embed(torch.stack([transform(patch) for patch in patches]))
        other = embed(
            torch.stack(
                [steps(transforms.Resize(224), normalisation=((0.1,), (0.9,)))(p) for p in patches]
            )
        )
    assert torch.cosine_similarity(found, expected).min() >= 0.999
    assert torch.cosine_similarity(found, other).min() < 0.99


def test_any_model_can_state_the_same_keys(tmp_path, slide):
    model = save_transformers(tmp_path, "Dinov2WithRegisters", num_register_tokens=4)
    with pytest.raises(MmsubError, match="encoder_resize, encoder_mean, encoder_std"):
        Backbone(PatchSettings(encoder="a/b"), tmp_path)
    keys = {"resize": 256, "crop": 224, "mean": IMAGENET[0], "std": IMAGENET[1]}
    keys = {f"encoder_{key}": value for key, value in keys.items()}
    settings = PatchSettings(encoder="a/b", encoder_pooling="class_and_mean", **keys)

    def embed(images):
        tokens = model(images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=-1)

    compare(slide, Backbone(settings, tmp_path), embed, 256, 224)


@pytest.mark.parametrize(
    ("keys", "pooler"),
    [({}, False), ({"encoder_pooling": "pooler"}, True), ({"preparation": 1}, True)],
)
def test_a_vit_gives_its_class_token_unless_its_pooler_is_wanted(tmp_path, slide, keys, pooler):
    model = save_transformers(tmp_path, "ViT", intermediate_size=48)
    processor = {"size": 224, "image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))

    def embed(images):
        output = model(images)
        return output.pooler_output if pooler else output.last_hidden_state[:, 0]

    compare(slide, Backbone(PatchSettings(encoder="a/b", **keys), tmp_path), embed, 224, 224)


def test_a_study_may_choose_another_patch_and_repeat_the_cards_options(tmp_path):
    save_timm(tmp_path, "vit_large_patch16_224", {}, init_values=1e-5)
    section = {"encoder": "UNI", "patch_microns": 256, "encoder_options": {"num_classes": 0}}
    image = load_study({"classes": ["a", "b"], "modalities": {"image": section}}).modalities[
        "image"
    ]
    assert (image.patch_microns, Backbone(image, tmp_path).resize) == (256, 224)
