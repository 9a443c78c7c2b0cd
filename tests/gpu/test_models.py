"""On a GPU, against Transformers there, or against float32 on the CPU, which the other tests hold to the libraries."""

import numpy as np
import pytest
import torch
from transformers import BertTokenizer, ViltConfig, ViltImageProcessorPil, ViltModel

from memeray.data.demo import WORDS
from memeray.data.pictures import decode_picture
from memeray.data.preprocessing import ViltPreprocessor
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.demo import write_tokenizer
from memeray.models.encoders import Encoder
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.vilt import Vilt
from tests.helpers import mixed_memes
from tests.models.test_text_encoder import write_encoder

pytestmark = pytest.mark.gpu
both_precisions = pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bf16", 0.04)])
EXACT = Compute(torch.device("cpu"), torch.float32)


def error(actual, expected):
    return ((actual.float().cpu() - expected.cpu()).norm() / expected.norm().item()).item()


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in trainable(model).values()])


def placed(compute, backbone, tuning="bitfit"):
    torch.manual_seed(0)
    return compute.place(Student(backbone, HeadShape("linear", 2), tuning))


def loss_of(student, compute, examples):
    with compute.autocast():
        return student(examples)[:, 0].sum()


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vilt")
    torch.manual_seed(0)
    model = ViltModel(ViltConfig(vocab_size=write_tokenizer(folder, WORDS)))
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@both_precisions
def test_full_size_vilt_equals_transformers(full_size, precision, tolerance):
    memes, compute = mixed_memes(32), Compute.find(precision)
    texts, pictures = [meme.text for meme in memes], [decode_picture(meme.image) for meme in memes]
    tokenizer = BertTokenizer.from_pretrained(full_size)
    tokens = tokenizer(texts, truncation=True, max_length=40, padding=True, return_tensors="pt")
    pixels = ViltImageProcessorPil(size={"shortest_edge": 256})(pictures, return_tensors="pt")
    ours, stock = placed(compute, Vilt(full_size)).backbone, ViltModel.from_pretrained(full_size).cuda()
    expected = stock(**tokens.to("cuda"), **pixels.to("cuda")).pooler_output
    with compute.autocast():
        features = ours(list(map(ViltPreprocessor(full_size, 256), memes)))
    direction = torch.randn_like(expected)
    for own in (features, expected):
        (own * direction).sum().backward()
    expected_gradient = torch.cat([stock.get_parameter(name).grad for name in trainable(ours.vilt)])
    errors = error(features, expected), error(gradient(ours), expected_gradient)
    print(precision, "relative errors of the features and the gradient:", errors)
    assert features.is_cuda and np.max(errors) < tolerance


@both_precisions
@pytest.mark.parametrize("top_blocks", [None, 1, 0])
@pytest.mark.parametrize("family", ["clip", "bert", "mpnet"])
def test_other_students_equal_the_cpus(family, top_blocks, precision, tolerance, clip_folder, tmp_path):
    folder = clip_folder if family == "clip" else write_encoder(tmp_path, family)
    encoder = Encoder("dual_encoder", None, top_blocks) if family == "clip" else Encoder("text", None, top_blocks, 128)
    examples, outcomes = list(map(encoder.preprocessor(folder), mixed_memes(12))), []
    for compute in (Compute.find(precision), EXACT):
        student = placed(compute, encoder.load(folder))
        with compute.scoring():
            cached = student.backbone.precompute(examples)
            features = student.backbone(cached)
        loss_of(student, compute, cached).backward()
        outcomes.append((features, gradient(student)))
    assert np.max(list(map(error, *outcomes))) < tolerance


@pytest.mark.parametrize("tuning", ["bitfit", "full"])
def test_replays_follow_new_batches_and_new_parameters(vilt_folder, tuning):
    examples, generator = list(map(ViltPreprocessor(vilt_folder, 48), mixed_memes(40))), np.random.default_rng(0)
    gpu = Compute.find("bf16")
    ours, exact = (placed(compute, Vilt(vilt_folder), tuning) for compute in (gpu, EXACT))
    for _ in range(20):
        # Gradients add up over two batches, with scoring between them.
        for size in generator.choice([1, 7, 8, 30], 2):
            batch = generator.choice(examples, size, replace=False).tolist()
            loss_of(ours, gpu, batch).backward()
            loss_of(exact, EXACT, batch).backward()
            with gpu.scoring():
                assert error(ours.backbone(batch), exact.backbone(batch)) < 0.04
        assert error(gradient(ours), gradient(exact)) < 0.04
        for own, other in zip(trainable(ours).values(), trainable(exact).values(), strict=True):
            own.data.copy_(other.data.add_(0.02 * torch.randn_like(other)))
            own.grad = other.grad = None
    assert all(1 < len(recorded) < 20 for recorded in ours.backbone._replay.recordings.values())


def test_a_second_pass_does_not_spoil_one_that_awaits_its_gradient(vilt_folder):
    examples, gradients = list(map(ViltPreprocessor(vilt_folder, 48), mixed_memes(16))), []
    for compute in (Compute.find("bf16"), EXACT):
        student = placed(compute, Vilt(vilt_folder))
        (loss_of(student, compute, examples[:8]) - 0.3 * loss_of(student, compute, examples[8:])).backward()
        gradients.append(gradient(student))
    assert error(*gradients) < 0.04
