import json
import shutil

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch

from memeray.data.pictures import decode_picture
from memeray.data.preprocessing import ClipPreprocessor
from memeray.data.rows import Meme
from memeray.errors import UserError
from memeray.models import clip_layers
from memeray.models.attention import attend_padded
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.dual_encoder import DualEncoder
from memeray.models.heads import HeadShape, side_by_side
from memeray.models.student import Student
from tests.helpers import encoded, mixed_memes, noise

MEMES = [
    *mixed_memes(5),
    Meme(encoded(noise(40, 40)), "A RED_square &amp; a Blue, circle!"),
    Meme(encoded(noise(9, 70))),
]


@pytest.fixture(scope="module", params=["clip", "siglip"])
def folder(request, clip_folder, tmp_path_factory):
    """OpenAI's layout, with QuickGELU, or SigLIP's: a timm trunk, attention pooling and no causal mask."""
    folder = shutil.copytree(clip_folder, tmp_path_factory.mktemp(request.param), dirs_exist_ok=True)
    config = json.loads((folder / "open_clip_config.json").read_text())
    model = config["model_cfg"]
    if request.param == "clip":
        model["quick_gelu"] = True
        model["text_cfg"]["pool_type"] = "argmax"
    else:
        vision = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "map", "timm_proj": "none"}
        model |= {"custom_text": True, "embed_dim": 64, "init_logit_bias": -10, "vision_cfg": vision}
        model["text_cfg"] |= {"no_causal_mask": True, "proj_bias": True, "tokenizer_kwargs": {"clean": "canonicalize"}}
        config["preprocess_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    weights = open_clip.create_model(f"local-dir:{folder}", load_weights=False).state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return folder


def stock_features(clip, examples):
    mean, std = (torch.tensor(clip.visual.preprocess_cfg[name]) for name in ("mean", "std"))
    pixels, tokens = (torch.tensor(np.stack([example[name] for example in examples])) for name in ("pixels", "tokens"))
    image = clip.encode_image(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
    return side_by_side(image, clip.encode_text(tokens.long()))


def test_preprocessing_is_open_clips(folder):
    clip, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokenizer, config = open_clip.get_tokenizer(f"local-dir:{folder}"), clip.visual.preprocess_cfg
    for meme in MEMES:
        example = ClipPreprocessor(folder)(meme)
        assert example["tokens"].tolist() == tokenizer(meme.text)[0].tolist()
        stock = transform(decode_picture(meme.image)).permute(1, 2, 0).numpy() * config["std"] + config["mean"]
        np.testing.assert_allclose(example["pixels"], stock * 255, atol=1e-3)


@pytest.mark.parametrize("kernel", ["cpu", "gpu"])
@pytest.mark.parametrize(("top_blocks", "side"), [(0, None), (1, None), (1, 64), (99, None), (None, None)])
def test_cached_activations_give_open_clips_outputs_and_gradients(folder, top_blocks, side, kernel, monkeypatch):
    if kernel == "gpu":
        monkeypatch.setattr(clip_layers, "attend", attend_padded)
    examples = list(map(ClipPreprocessor(folder, side), MEMES))
    ours = Student(DualEncoder(folder, top_blocks, side), HeadShape("mlp", 2), "bitfit").backbone
    stock = open_clip.create_model(f"local-dir:{folder}", force_image_size=side).eval()
    ours.rows_in_cache = 3
    with torch.no_grad():
        cached = ours.precompute(examples)
    features, expected = ours(cached), stock_features(stock, examples)
    torch.testing.assert_close(features, expected, atol=2e-5, rtol=1e-4)
    assert bool(trainable(ours)) == (top_blocks != 0)
    if top_blocks != 0:
        features[:, ::3].sum().backward()
        expected[:, ::3].sum().backward()
    for name, parameter in trainable(ours.clip).items():
        gradient = stock.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-4 * max(1, gradient.abs().max().item()), rtol=0)


@pytest.mark.parametrize("top_blocks", [1, None])
def test_fewer_tokens_change_nothing_for_a_text_that_fits_or_are_refused(folder, top_blocks, tmp_path):
    if "siglip" in folder.name:
        with pytest.raises(UserError, match="padding"):
            DualEncoder(folder, top_blocks, max_tokens=12)
        return
    memes = [meme for meme in MEMES if not ClipPreprocessor(folder, None, 12).cuts(meme)]
    short = Student(DualEncoder(folder, top_blocks, max_tokens=12), HeadShape("mlp", 2), "full").backbone
    short.save(tmp_path, trainable(short))
    with torch.no_grad():
        features = short(short.precompute(list(map(ClipPreprocessor(folder, None, 12), memes))))
    expected = stock_features(
        open_clip.create_model(f"local-dir:{tmp_path}"), list(map(ClipPreprocessor(folder), memes))
    )
    assert len(memes) > 3
    torch.testing.assert_close(features, expected, atol=2e-5, rtol=1e-4)


def test_dropping_patches_keeps_the_class_token_and_the_text(folder):
    backbone = DualEncoder(folder, 1)
    with torch.no_grad():
        whole = backbone.precompute(list(map(ClipPreprocessor(folder), MEMES)))
    thinned = backbone.thinned(whole, np.arange(len(whole), dtype=np.uint64), 0.75)
    for before, after in zip(whole, thinned, strict=True):
        places = (after["image"][:, None] == before["image"]).all(-1).argmax(1)
        assert len(set(places)) == 1 + round((len(before["image"]) - 1) / 4) and places[0] == 0
        assert after["text"] is before["text"]
    assert not torch.allclose(backbone(thinned), backbone(whole))


def test_only_biases_and_norms_of_the_top_blocks_train(clip_folder):
    names = trainable(Student(DualEncoder(clip_folder, 1), HeadShape("mlp", 2), "bitfit").backbone.clip)
    parts = ["ln_1.weight", "ln_1.bias", "attn.in_proj_bias", "attn.out_proj.bias", "ln_2.weight", "ln_2.bias"]
    parts += ["mlp.c_fc.bias", "mlp.c_proj.bias"]
    blocks = {f"{tower}transformer.resblocks.1.{part}" for tower in ("", "visual.") for part in parts}
    assert set(names) == blocks | {"ln_final.weight", "ln_final.bias", "visual.ln_post.weight", "visual.ln_post.bias"}


def test_a_model_for_another_picture_size_loads_again_as_it_was(folder, tmp_path):
    examples = list(map(ClipPreprocessor(folder, 64), MEMES))
    backbone = Student(DualEncoder(folder, None, 64), HeadShape("mlp", 2), "full").backbone
    for parameter in trainable(backbone).values():
        parameter.data += 0.01
    backbone.save(tmp_path, trainable(backbone))
    stock = open_clip.create_model(f"local-dir:{tmp_path}", force_image_size=64).eval()
    torch.testing.assert_close(stock_features(stock, examples), backbone(examples), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(DualEncoder(tmp_path, None, 64)(examples), backbone(examples))


def test_what_it_saves_loads_in_open_clip_with_frozen_weights_to_the_bit(folder, tmp_path):
    compute = Compute.find("bf16", torch.device("cpu"))
    backbone = compute.place(Student(DualEncoder(folder, 1), HeadShape("mlp", 2), "bitfit")).backbone
    for parameter in trainable(backbone).values():
        parameter.data += 1
    backbone.save(tmp_path, trainable(backbone))
    saved, original = (open_clip.create_model(f"local-dir:{own}").state_dict() for own in (tmp_path, folder))
    assert all(torch.equal(saved[name], original[name] + (name in trainable(backbone.clip))) for name in original)
