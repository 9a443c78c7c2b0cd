"""An ONNX graph's products with its weights, in 8 bits.

ONNX Runtime rounds an input on one scale, which a transformer's few huge activations would stretch. So part of each
channel's size is first moved into the weights, as in SmoothQuant (Xiao et al., 2023), and each token is scaled to 1.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

from memeray.data.preprocessing import Example
from memeray.inference.onnx_scorer import run_graph

_TINY = np.float32(1e-4)


def quantise(source: Path, file: Path, samples: Sequence[Example]) -> None:
    """`samples` show how large each channel gets. A value beyond theirs is not clipped."""
    model = onnx.load(source)
    weights = {tensor.name: tensor for tensor in model.graph.initializer if len(tensor.dims) == 2}
    products: dict[str, list[NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            products[node.input[0]].append(node)
    constants = {"int8/last_axis": np.array([-1]), "int8/tiny": np.asarray(_TINY)}
    replacements: dict[str, list[NodeProto]] = {}
    for name, peaks in _channel_peaks(source, list(products), samples).items():
        matrices = [numpy_helper.to_array(weights[node.input[1]]) for node in products[name]]
        moved = np.sqrt(peaks / np.abs(np.hstack(matrices)).max(axis=1).clip(_TINY))
        constants[f"{name}/smoothing"], before = 1 / moved, _scaling(name)
        for node, matrix in zip(products[name], matrices, strict=True):
            (output,) = node.output
            constants[f"{output}/weight"] = matrix * moved[:, None]
            replacements[output] = [
                *before,
                helper.make_node("MatMul", [f"{name}/scaled", f"{output}/weight"], [f"{output}/unit"], node.name),
                helper.make_node("Mul", [f"{output}/unit", f"{name}/size"], [output]),
            ]
            before = []
    nodes = [own for node in model.graph.node for own in replacements.get(node.output[0], [node])]
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in model.graph.initializer if tensor.name in used]
    tensors = [*kept, *(numpy_helper.from_array(array, name) for name, array in constants.items())]
    model.graph.CopyFrom(helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, tensors))
    # Weights get 7 bits, since x86 without VNNI overflows on 8, and a model must score alike everywhere.
    quantize_dynamic(
        model,
        file,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=[node.name for own in products.values() for node in own],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
        use_external_data_format=True,
    )


def _scaling(name: str) -> list[NodeProto]:
    return [
        helper.make_node("Mul", [name, f"{name}/smoothing"], [f"{name}/smooth"]),
        helper.make_node("Abs", [f"{name}/smooth"], [f"{name}/absolute"]),
        helper.make_node("ReduceMax", [f"{name}/absolute", "int8/last_axis"], [f"{name}/peak"]),
        helper.make_node("Max", [f"{name}/peak", "int8/tiny"], [f"{name}/size"]),
        helper.make_node("Div", [f"{name}/smooth", f"{name}/size"], [f"{name}/scaled"]),
    ]


def _channel_peaks(source: Path, names: list[str], samples: Sequence[Example]) -> dict[str, np.ndarray]:
    model, probe = onnx.load(source, load_external_data=False), source.with_name("probe.onnx")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    onnx.save(model, probe)
    session = onnxruntime.InferenceSession(probe, providers=["CPUExecutionProvider"])
    peaks = dict.fromkeys(names, np.asarray(_TINY))
    for example in samples:
        for name, values in zip(names, run_graph(session, example)[1:], strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(values).reshape(-1, values.shape[-1]).max(axis=0))
    probe.unlink()
    return peaks
