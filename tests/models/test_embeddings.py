import numpy as np
import pytest
import torch

from memeray.models.encoders import Encoder
from tests.helpers import mixed_memes


@pytest.mark.parametrize(("architecture", "fixture"), [("dual_encoder", "clip_folder"), ("text", "bert_folder")])
@torch.no_grad()
def test_a_teacher_gets_the_same_embeddings_from_a_students_activations(request, architecture, fixture):
    folder, tokens = request.getfixturevalue(fixture), 32 if architecture == "text" else None
    whole, cut = (Encoder(architecture, top_blocks=blocks, max_tokens=tokens) for blocks in (0, 1))
    examples, student = list(map(whole.preprocessor(folder), mixed_memes(6))), cut.load(folder)
    continued = student.embeddings(student.precompute(examples))
    for own, expected in zip(continued, whole.load(folder).precompute(examples), strict=True):
        assert own.keys() == expected.keys()
        for name in own:
            np.testing.assert_allclose(own[name], expected[name], atol=1e-5)
