import numpy as np
import onnx
import onnxruntime
import pytest

import memeray
from memeray.inference import export, saved
from memeray.inference.int8 import quantise
from memeray.inference.onnx_scorer import OnnxScorer, graph_inputs
from memeray.stages.export import _problem
from tests.helpers import encoded, mixed_memes, noise

MEMES = [*mixed_memes(12), memeray.Meme(None, "red")]


def test_an_export_is_its_source_at_any_size_and_in_any_batch(student, tmp_path):
    model, _ = student
    export.write_export(model, tmp_path)
    source, exported = memeray.load(str(model.folder)), memeray.load(tmp_path)
    examples = list(map(source.preprocess, MEMES))
    expected = source.logits(examples)
    np.testing.assert_allclose(exported.logits(examples), expected, atol=2e-5)
    assert {node.domain for node in onnx.load(tmp_path / saved.GRAPH).graph.node} == {""}

    session = onnxruntime.InferenceSession(tmp_path / saved.GRAPH)
    rows = [graph_inputs(source.preprocess(memeray.Meme(MEMES[0].image, meme.caption))) for meme in MEMES[:5]]
    longest = max(row["tokens"].shape[1] for row in rows)
    for row in rows:
        row |= {name: np.pad(row[name], ((0, 0), (0, longest - row[name].shape[1]))) for name in ("tokens", "mask")}
    batch = {own.name: np.concatenate([row[own.name] for row in rows]) for own in session.get_inputs()}
    alone = source.logits([source.preprocess(memeray.Meme(MEMES[0].image, meme.caption)) for meme in MEMES[:5]])
    np.testing.assert_allclose(session.run(None, batch)[0], alone, atol=2e-5)

    if model.description.encoder.architecture == "dual_encoder":
        picture = noise(4, 3).resize((120, 90))
        example = source.preprocess(memeray.Meme(encoded(picture), "red circle"))
        unprepared = {"tokens": graph_inputs(example)["tokens"][:, :4], "pixels": np.asarray(picture)[None]}
        np.testing.assert_allclose(session.run(None, unprepared)[0], source.logits([example]), atol=0.01)

    quantise(tmp_path / saved.GRAPH, tmp_path / "int8.onnx", examples[:4])
    int8 = OnnxScorer(tmp_path / "int8.onnx")
    assert 0 < np.abs(int8(examples) - expected).max() < 0.03
    np.testing.assert_allclose(int8(examples[3:4])[0], int8(examples)[3], atol=1e-6)


@pytest.mark.parametrize(
    ("found", "int8", "problem"),
    [
        ({"auroc": 0.896, "largest_change": 0.2, "labels_changed": 5}, True, None),
        ({"auroc": 0.894}, True, "without --int8"),
        ({"labels_changed": 6}, True, "6 get another label"),
        ({"largest_change": 0.0002}, False, "moves by 0.0002"),
    ],
)
def test_an_export_that_loses_too_much_is_refused(found, int8, problem):
    said = _problem(
        {"rows": 100, "source_auroc": 0.9, "auroc": 0.9, "largest_change": 0, "labels_changed": 0} | found, int8
    )
    assert problem in said if problem else said is None
