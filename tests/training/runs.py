"""Small whole runs of the loop, importable by the processes that play its workers."""

import numpy as np
import safetensors.torch
import torch

from memeray.config import settings
from memeray.data.preprocessing import ViltPreprocessor
from memeray.data.shards import row_hashes
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.vilt import MaskedVilt, Vilt
from memeray.training import workers
from memeray.training.classifier import Task, fit_classifier, score
from memeray.training.loop import Loop, Rows, Worksite
from memeray.training.objectives import MaskedWords
from tests.helpers import labelled_rows, memory_feed, mixed_memes

# 25 training rows in batches of 8 leave a last batch of one row, so that a second worker has none.
ROWS = labelled_rows(np.arange(32) % 3 // 2, validation=7)
FLOAT32 = Compute(torch.device("cpu"), torch.float32)


def feed_for(folder):
    return memory_feed(list(map(ViltPreprocessor(folder, 32), mixed_memes(len(ROWS)))))


def student_run(folder, compute=FLOAT32, **site):
    torch.manual_seed(0)
    model = compute.place(Student(Vilt(folder), HeadShape("mlp", 2, dropout=0.3), "bitfit"))
    task, worksite = Task(ROWS, feed_for(folder), 2), Worksite(compute, **site)
    teacher = 3 * np.random.default_rng(0).normal(size=(len(ROWS), 2))
    own = settings.Student(epochs=3, batch_size=8, learning_rate=3e-3)
    position = fit_classifier(model, task, own, 0, worksite, teacher_logits=teacher, distill=settings.Distill())
    return model, position, {"scores": torch.from_numpy(score(model, task, task.numbers("val"), worksite))}


def dapt_run(folder, compute=FLOAT32, **site):
    model, rows = compute.place(MaskedVilt(folder)), Rows(np.arange(25), row_hashes(ROWS), feed_for(folder))
    own = settings.Dapt(epochs=3, batch_size=8, learning_rate=1e-3)
    return model, Loop(MaskedWords(model, 0.15, 4), rows, own, 0, Worksite(compute, **site)).run(), {}


def outcome(run, folder, **site):
    model, position, extras = run(folder, **site)
    # A key's bias shifts all of a query's scores alike. Its gradient is rounding noise, which Adam magnifies.
    parameters = {name: value.detach().cpu() for name, value in trainable(model).items() if "key.bias" not in name}
    return (
        parameters
        | extras
        | {"history": torch.tensor([value for epoch in position.history for value in epoch.values()])}
    )


def as_worker(rank, folder, out, compute=FLOAT32):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{out}/group", rank=rank, world_size=2)
    assert workers.agree(7, compute.device) and not workers.agree(rank, compute.device)
    for run in (student_run, dapt_run):
        safetensors.torch.save_file(
            outcome(run, folder, compute=compute, micro_batch=3), out / f"{run.__name__}_{rank}"
        )
    torch.distributed.destroy_process_group()
