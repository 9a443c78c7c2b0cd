from dataclasses import asdict

import pandas as pd
import pytest
import torch

from memeray.inference import saved
from memeray.inference.calibration import Calibration
from memeray.inference.torch_model import save_student
from memeray.models.bitfit import trainable
from memeray.models.encoders import Encoder
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.store.location import Location

ENCODERS = {
    "vilt_folder": Encoder("vilt", 48),
    "clip_folder": Encoder("dual_encoder", top_blocks=1),
    "bert_folder": Encoder("text", top_blocks=2, max_tokens=32),
}


@pytest.fixture(scope="session", params=ENCODERS)
def student(request, tmp_path_factory):
    """A saved student of each kind, with its tuned parameters moved at random, and the backbone that it began as."""
    encoder, backbone = ENCODERS[request.param], request.getfixturevalue(request.param)
    torch.manual_seed(0)
    model = Student(encoder.load(backbone), HeadShape("mlp", 2), "bitfit")
    for parameter in trainable(model).values():
        parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    folder = Location(str(tmp_path_factory.mktemp("student")))
    description = saved.Description(encoder, asdict(model.head.shape), ("a", "b"), Calibration(), precision="float32")
    save_student(model, description, folder)
    pd.DataFrame({"fingerprint": [], "role": []}).to_parquet((folder / saved.SEEN).local())
    (folder / saved.CARD).write_json({"settings": {"name": "small"}})
    (folder / "README.md").write_bytes(b"")
    return saved.SavedModel(folder), backbone
