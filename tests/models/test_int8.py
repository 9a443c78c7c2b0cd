import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memeray.models.compute import Compute
from memeray.models.linear import linear

COMPUTE = Compute.find("int8", torch.device("cpu"))
pytestmark = pytest.mark.skipif(not COMPUTE.int8, reason="This CPU has no VNNI")


def error(ours, exact):
    return ((ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


@pytest.mark.parametrize("dtype", [torch.float32, COMPUTE.dtype])
@pytest.mark.parametrize("seed", range(3))
def test_every_token_and_its_gradient_are_close_despite_huge_channels_and_tokens(dtype, seed):
    torch.manual_seed(seed)
    layer, inputs = nn.Linear(256, 96, bias=False).requires_grad_(False), torch.randn(3, 7, 256)
    # As in a trained transformer, where the weights make little of a channel that is always huge.
    inputs[..., 5] *= 60
    layer.weight[:, 5] /= 60
    inputs = (inputs * 10 ** torch.randint(-6, 4, (3, 7, 1)).float()).requires_grad_()
    direction, exact = torch.randn(3, 7, 96), F.linear(inputs, layer.weight)
    ours = linear(inputs, Compute(COMPUTE.device, dtype, int8=True).place(layer))
    assert 0.01 < error(ours, exact) < 0.1
    assert error(*(torch.autograd.grad(own, inputs, direction.to(own))[0] for own in (ours, exact))) < 0.03


def test_a_token_of_zeros_gives_the_bias():
    layer = COMPUTE.place(nn.Linear(64, 32).requires_grad_(False))
    with COMPUTE.scoring():
        assert error(linear(torch.zeros(2, 64), layer, gelu=True), F.gelu(layer.bias)) < 0.01


def test_a_matrix_that_is_trained_or_of_an_odd_size_is_not_rounded():
    inputs, compute = torch.randn(4, 64), Compute(COMPUTE.device, torch.float32, int8=True)
    for layer in (nn.Linear(64, 32), nn.Linear(64, 30).requires_grad_(False)):
        torch.testing.assert_close(linear(inputs, compute.place(layer)), layer(inputs))
