"""Text encoders of several families, against Transformers on one padded batch."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from memeray.data.demo import WORDS
from memeray.data.preprocessing import TextPreprocessor
from memeray.errors import UserError
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.demo import write_tokenizer
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.text_encoder import MaskedText, TextEncoder
from tests.helpers import mixed_memes

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}


def write_encoder(folder, family, **options):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    config = AutoConfig.for_model(
        family, vocab_size=write_tokenizer(folder, WORDS), initializer_range=0.2, **SIZES | ids | options
    )
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module", params=["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert", "deberta-v2"]
)
def folder(request, tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), request.param)


def inputs_for(folder):
    examples = list(map(TextPreprocessor(folder, 128), mixed_memes(12)))
    rows = [torch.from_numpy(example["tokens"]).long() for example in examples]
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
    return examples, {"input_ids": pad_sequence(rows, batch_first=True), "attention_mask": mask}


def mean_states(model, inputs):
    mask = inputs["attention_mask"][..., None]
    return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("top_blocks", [None, 2, 9])
def test_features_gradients_and_the_saved_folder_are_the_stock_models(folder, top_blocks, tmp_path):
    examples, inputs = inputs_for(folder)
    compute, stock = Compute.find("float32"), AutoModel.from_pretrained(folder)
    ours = compute.place(Student(TextEncoder(folder, top_blocks), HeadShape("linear", 2), "bitfit")).backbone
    with compute.scoring():
        examples = ours.precompute(examples)
    features, expected = ours(examples), mean_states(stock, inputs)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)
    for own in (features, expected):
        own.sin().sum().backward()
    tuned = trainable(ours)
    assert any(".0." in name for name in tuned) == (top_blocks != 2) and any(".2." in name for name in tuned)
    for name, parameter in tuned.items():
        assert parameter.ndim == 1
        torch.testing.assert_close(parameter.grad, stock.get_parameter(name[8:]).grad, atol=2e-3, rtol=1e-3)
        parameter.data += 0.1

    ours.save(tmp_path, tuned)
    torch.testing.assert_close(
        mean_states(AutoModel.from_pretrained(tmp_path), inputs), ours(examples), atol=1e-4, rtol=0
    )


def test_masked_logits_are_the_stock_models_and_survive_saving(folder, tmp_path):
    examples, inputs = inputs_for(folder)
    masked = [np.arange(1, len(example["tokens"]), 7) for example in examples]
    ours = MaskedText(folder)
    ours.word_logits(examples, masked).sum().backward()
    for parameter in trainable(ours).values():
        # DDP would wait for a gradient that never came.
        parameter.data -= 0.01 * parameter.grad.sign()
    ours.save(tmp_path, trainable(ours))
    stock = AutoModelForMaskedLM.from_pretrained(tmp_path)(**inputs).logits
    expected = torch.cat([row[places] for row, places in zip(stock, masked, strict=True)])
    torch.testing.assert_close(ours.word_logits(examples, masked), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("family", "options"), [("albert", {}), ("deberta-v2", {"conv_kernel_size": 3})])
def test_an_encoder_that_cannot_be_cut_says_so_and_runs_whole(tmp_path, family, options):
    examples, _ = inputs_for(write_encoder(tmp_path, family, **options))
    with pytest.raises(UserError, match="cannot be cut"):
        TextEncoder(tmp_path, 2)
    assert TextEncoder(tmp_path, None)(examples).shape == (12, 32)


def test_no_weight_is_made_up(bert_folder, vilt_folder, tmp_path):
    AutoModel.from_pretrained(bert_folder).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="DAPT needs the masked-language head"):
        MaskedText(tmp_path)
    shutil.copy(vilt_folder / "pytorch_model.bin", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks \d+ of its model's weights"):
        TextEncoder(tmp_path, None)
