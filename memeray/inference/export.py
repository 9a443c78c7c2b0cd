"""A saved student to a folder that ONNX Runtime runs."""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from memeray.data import ocr
from memeray.data.preprocessing import Example
from memeray.inference import saved
from memeray.inference.int8 import quantise
from memeray.inference.torch_model import load_head
from memeray.models.graphs import Graph, load_graph
from memeray.models.heads import Head, HeadShape
from memeray.models.hub import descriptions
from memeray.store.location import Location

_REQUIREMENTS = (
    *("filelock", "ftfy", "ijson", "numpy", "onnxruntime", "pillow"),
    *("pyarrow", "pydantic", "pyyaml", "rich", "tokenizers"),
)


class _Classifier(nn.Module):
    def __init__(self, graph: Graph, head: Head) -> None:
        super().__init__()
        self.features, self.head = graph, head

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.head.layers(self.features(**inputs))


def write_export(model: saved.SavedModel, folder: Path, int8_samples: Sequence[Example] = ()) -> None:
    """With samples of its inputs, in int8."""
    int8 = bool(int8_samples)
    source, description = model.folder.local(), model.description
    (folder / saved.BACKBONE).mkdir(parents=True)
    for file in (*descriptions(source / saved.BACKBONE), *(source / name for name in saved.PROVENANCE)):
        shutil.copyfile(file, folder / file.relative_to(source))
    packages = sorted({*_REQUIREMENTS, *(ocr.PACKAGES if description.ocr else ())})
    (folder / "requirements.txt").write_text("".join(f"{name}=={metadata.version(name)}\n" for name in packages))
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        traced, folded = Path(scratch, "traced.onnx"), Path(scratch, "folded.onnx")
        logging.disable(logging.WARNING)
        try:
            _trace(model, traced)
            _fold(traced, folded if int8 else folder / saved.GRAPH)
            if int8:
                quantise(folded, folder / saved.GRAPH, int8_samples)
        finally:
            logging.disable(logging.NOTSET)
    replace(description, exported="int8" if int8 else "float32").write(Location(str(folder)))


def _trace(model: saved.SavedModel, file: Path) -> None:
    description, backbone = model.description, model.folder.local() / saved.BACKBONE
    graph = load_graph(description.encoder, backbone)
    classifier = _Classifier(graph, Head(graph.width, HeadShape(**description.head))).eval()
    load_head(classifier.head, model.folder)
    # The tracer takes a size of 1 for a constant, and two equal sizes for one.
    tokens = torch.full((2, 7), 5)
    every = {
        "tokens": tokens,
        "mask": torch.ones_like(tokens),
        "pixels": torch.zeros(2, 192, 352, 3, dtype=torch.uint8),
    }
    inputs = {name: every[name] for name in graph.free_sizes}
    torch.onnx.export(
        classifier,
        kwargs={"inputs": inputs},
        f=file,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_shapes={"inputs": {name: {0: "batch"} | free for name, free in graph.free_sizes.items()}},
        verbose=False,
    )


def _fold(traced: Path, file: Path) -> None:
    """The exporter leaves large weights to be joined and transposed at each start, where they cannot be quantised."""
    options = onnxruntime.SessionOptions()
    # Higher levels bring in operators that only ONNX Runtime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(file), 3
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{file.name}.data")
    onnxruntime.InferenceSession(traced, options, providers=["CPUExecutionProvider"])
