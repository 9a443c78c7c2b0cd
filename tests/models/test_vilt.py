import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BertTokenizer, ViltConfig, ViltForMaskedLM, ViltImageProcessorPil, ViltModel

from memeray.data import preprocessing
from memeray.data.demo import WORDS
from memeray.data.pictures import decode_picture
from memeray.data.preprocessing import ViltPreprocessor
from memeray.errors import UserError
from memeray.models import vilt
from memeray.models.attention import attend_padded
from memeray.models.backbone import Backbone
from memeray.models.bitfit import count_parameters, trainable
from memeray.models.compute import Compute
from memeray.models.demo import write_small_vilt
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.vilt import MaskedVilt, Vilt
from memeray.training.objectives import Batch, MaskedWords, mask_words
from tests.helpers import mixed_memes

MEMES = mixed_memes(14)
CPU = torch.device("cpu")
needs_vnni = pytest.mark.skipif(not Compute.find("int8", CPU).int8, reason="int8 needs VNNI")


@pytest.fixture(scope="module")
def examples(vilt_folder):
    return list(map(ViltPreprocessor(vilt_folder, 48), MEMES))


@pytest.fixture(scope="module")
def stock_inputs(vilt_folder):
    texts, pictures = [meme.text for meme in MEMES], [decode_picture(meme.image) for meme in MEMES]
    tokenizer = BertTokenizer.from_pretrained(vilt_folder)
    processor = ViltImageProcessorPil(size={"shortest_edge": 48}, size_divisor=16)
    tokens = tokenizer(texts, truncation=True, max_length=40, padding=True, return_tensors="pt")
    return {**tokens, **processor(pictures, return_tensors="pt")}


def assert_same_gradients(ours, stock, prefix=""):
    assert trainable(ours)
    for name, parameter in trainable(ours).items():
        expected = stock.get_parameter(name.removeprefix(prefix)).grad
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-4, atol=1e-5 * max(1, expected.abs().max().item()))


@pytest.mark.parametrize("kernel", ["cpu", "gpu"])
@pytest.mark.parametrize("tuning", ["bitfit", "full"])
def test_outputs_and_gradients_equal_transformers(vilt_folder, examples, stock_inputs, tuning, kernel, monkeypatch):
    if kernel == "gpu":
        monkeypatch.setattr(vilt, "attend", attend_padded)
    assert len({example["pixels"].shape for example in examples}) > 3
    ours = Student(Vilt(vilt_folder), HeadShape("linear", 2), tuning).backbone
    stock = ViltModel.from_pretrained(vilt_folder)
    features, expected = ours(examples), stock(**stock_inputs).pooler_output
    torch.testing.assert_close(features, expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(examples), expected)
    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    features.backward(direction)
    expected.backward(direction)
    assert_same_gradients(ours, stock, "vilt.")


def test_dapt_loss_and_gradients_equal_eq_7_on_transformers(vilt_folder, examples, stock_inputs):
    seeds, mask_id = np.arange(len(examples), dtype=np.uint64), preprocessing.mask_id(vilt_folder)
    ours, stock = MaskedVilt(vilt_folder), ViltForMaskedLM.from_pretrained(vilt_folder)
    stock.mlm_score.decoder.bias.data = torch.load(vilt_folder / "pytorch_model.bin")["mlm_score.bias"]
    losses = MaskedWords(ours, 0.3, mask_id)(Batch(np.arange(len(examples)), examples, seeds, 0))["loss"]

    words = stock_inputs["input_ids"]
    is_masked = torch.zeros_like(words, dtype=torch.bool)
    for row, places in enumerate(mask_words(examples, seeds, 0.3, mask_id)[1]):
        is_masked[row, places] = True
    logits = stock(**stock_inputs | {"input_ids": words.masked_fill(is_masked, mask_id)}).logits
    expected = (-logits.log_softmax(-1).gather(2, words[..., None])[..., 0] * is_masked).sum(1) / is_masked.sum(1)

    torch.testing.assert_close(losses, expected)
    losses.mean().backward()
    expected.mean().backward()
    assert_same_gradients(ours, stock)
    assert not trainable(ours.vilt.pooler)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("bf16", 0.05), pytest.param("int8", 0.08, marks=needs_vnni)]
)
def test_a_score_does_not_depend_on_its_batch(vilt_folder, examples, precision, tolerance):
    compute, exact = Compute.find(precision, CPU), Vilt(vilt_folder)(examples)
    model = compute.place(Vilt(vilt_folder).requires_grad_(False))
    with compute.scoring():
        alone = torch.cat([model([example]) for example in examples])
        for features in (alone, model(examples), model(examples[::-1]).flip(0)):
            torch.testing.assert_close(features.float(), exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("rounded", ["bf16", pytest.param("int8", marks=needs_vnni)])
def test_rounded_gradients_follow_float32s(vilt_folder, examples, rounded):
    gradients = []
    for precision in ("float32", rounded):
        compute = Compute.find(precision, CPU)
        torch.manual_seed(0)
        student = compute.place(Student(Vilt(vilt_folder), HeadShape("linear", 2), "bitfit"))
        with compute.autocast():
            loss = student(examples)[:, 0].sum()
        loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trainable(student).values()]))
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


def test_dropping_patches_equals_hiding_them_from_transformers(vilt_folder, examples, stock_inputs):
    ours, stock = Vilt(vilt_folder), ViltModel.from_pretrained(vilt_folder)
    seeds = np.arange(len(examples), dtype=np.uint64)
    thinned = ours.thinned(examples, seeds, 0.5)
    for row, example in enumerate(thinned):
        inputs = {name: tensor[row : row + 1] for name, tensor in stock_inputs.items()}
        height, width, _ = example["pixels"].shape
        pixels = inputs.pop("pixel_values")[..., :height, :width]
        # Unpadded, Transformers gives every patch, but shuffled.
        embedded, _, (places, _) = stock.embeddings.visual_embed(pixels, torch.ones(1, height, width), -1)
        is_kept = np.r_[True, np.isin(places[0, :, 0] * (width // 16) + places[0, :, 1], example["patches"])]
        assert len(example["patches"]) == round(height * width / 16**2 / 2)
        inputs |= {"image_embeds": embedded, "pixel_mask": torch.from_numpy(is_kept)[None].long()}
        torch.testing.assert_close(ours(thinned)[row], stock(**inputs).pooler_output[0])


def test_each_rows_seed_decides_its_patches_and_scoring_drops_none(vilt_folder, examples):
    student = Student(Vilt(vilt_folder), HeadShape("linear", 2), "bitfit", patch_drop=0.5)
    seeds = np.arange(len(examples), dtype=np.uint64)
    logits = student(examples, seeds)
    torch.testing.assert_close(student(examples[3:5], seeds[3:5]), logits[3:5])
    assert not torch.allclose(student(examples, seeds + 100), logits)
    torch.testing.assert_close(student(examples), student.head(student.backbone(examples)))


@pytest.mark.parametrize("tied", [False, True])
def test_what_dapt_saves_loads_whole_in_transformers(vilt_folder, tmp_path, tied):
    source = tmp_path / "tied" if tied else vilt_folder
    if tied:
        write_small_vilt(source, WORDS, width=32, blocks=2)
    model = MaskedVilt(source)
    assert (model.mlm_score.decoder.weight is model.vilt.get_input_embeddings().weight) == tied
    for parameter in trainable(model).values():
        parameter.data += 0.01
    model.save(tmp_path / "saved", trainable(model))

    stock, report = ViltForMaskedLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for loaded in (stock, MaskedVilt(tmp_path / "saved")):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_saved_bitfit_backbone_keeps_its_frozen_weights_to_the_bit(vilt_folder, tmp_path):
    backbone = Compute.find("bf16", CPU).place(Student(Vilt(vilt_folder), HeadShape("linear", 2), "bitfit")).backbone
    for parameter in trainable(backbone).values():
        parameter.data += 1
    backbone.save(tmp_path, trainable(backbone))
    saved, original = (ViltModel.from_pretrained(folder).state_dict() for folder in (tmp_path, vilt_folder))
    for name, weight in original.items():
        is_tuned = name.endswith("bias") or "layernorm" in name.lower()
        assert torch.equal(saved[name], weight + is_tuned), name


@pytest.mark.parametrize(("head", "counts"), [("linear", (125_954, 111_596_546)), ("mlp", (716_546, 112_187_138))])
def test_full_size_student_has_the_papers_parameter_counts(tmp_path, head, counts):
    with torch.device("meta"):
        backbone = Backbone(tmp_path)
        backbone.vilt, backbone.width = ViltModel(ViltConfig()), 768
        student = Student(backbone, HeadShape(head, 2), "bitfit")
    assert tuple(count_parameters(student).values()) == counts
    assert any(isinstance(layer, nn.GELU) for layer in student.head.layers) == (head == "mlp")


def test_a_backbone_that_would_run_wrongly_is_refused(vilt_folder, tmp_path):
    Vilt(vilt_folder).save(tmp_path / "headless", {})
    with pytest.raises(UserError, match=r"dapt\.epochs=0"):
        MaskedVilt(tmp_path / "headless")
    config = shutil.copytree(vilt_folder, tmp_path / "dropout") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_dropout_prob": 0.1}))
    with pytest.raises(UserError, match="hidden_dropout_prob"):
        Vilt(config.parent)
