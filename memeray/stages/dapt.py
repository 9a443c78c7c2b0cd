"""DAPT: masked language modelling on the users' posts, from the pretrained encoder to the student's backbone."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from memeray.config.settings import Settings
from memeray.data.examples import Examples
from memeray.data.preprocessing import mask_id
from memeray.data.shards import row_hashes
from memeray.errors import UserError
from memeray.models.hub import TRANSFORMERS, Pretrained
from memeray.progress import Report
from memeray.runtime.feed import RayFeed
from memeray.runtime.train import train
from memeray.stages.backbones import Reader, student_reader
from memeray.stages.inputs import prepare_inputs
from memeray.stages.pipeline import Job, Pipeline, once, worksite
from memeray.stages.rows import corpus_rows
from memeray.store.artifacts import Artifact, Spec, digest
from memeray.store.location import Location

BACKBONE = "backbone"


def _reader(pipeline: Pipeline) -> Reader:
    """DAPT changes every block, so none is computed ahead."""
    reader = student_reader(pipeline)
    return replace(reader, encoder=replace(reader.encoder, top_blocks=None))


def adapted_reader(pipeline: Pipeline, adapted: Artifact) -> Reader:
    pretrained = Pretrained(str(adapted.folder / BACKBONE), TRANSFORMERS, adapted.key)
    return replace(student_reader(pipeline), pretrained=pretrained)


@once
def dapt_spec(pipeline: Pipeline) -> Spec:
    """Makes the inputs, which its key depends on."""
    settings = pipeline.settings
    if not settings.dapt.epochs:
        raise UserError("These settings have no DAPT (dapt.epochs=0). It needs an epoch, and ViLT or a text encoder.")
    reader, uri = _reader(pipeline), settings.dapt.data or settings.data.source
    rows = digest(corpus_rows(pipeline, uri)["id"].tolist())
    return Spec(
        "dapt",
        1,
        settings.pick("seed", "precision", "dapt"),
        {"inputs": prepare_inputs(pipeline, uri, reader).key, "backbone": reader.pretrained.revision, "rows": rows},
        {"dapt.data": uri} | settings.names("student"),
    )


@once
def dapt(pipeline: Pipeline) -> Artifact:
    spec, settings, reader = dapt_spec(pipeline), pipeline.settings, _reader(pipeline)
    uri = spec.names["dapt.data"]
    inputs = prepare_inputs(pipeline, uri, reader)

    def build(job: Job) -> dict[str, Any]:
        examples = Examples.of(corpus_rows(pipeline, uri), inputs.folder)
        if not examples.index["maskable"].any():
            raise UserError(f"No training row of {uri} has a word for DAPT to mask. Skip it with dapt.epochs=0.")
        training = partial(_train, settings, reader, examples, job.folder, job.checkpoint)
        return train(training, job.cluster, job.report)

    return pipeline.make(spec, build, [inputs])


def _train(
    settings: Settings, reader: Reader, examples: Examples, out: Location, checkpoint: Location, report: Report
) -> dict[str, Any]:
    from memeray.models.bitfit import trainable
    from memeray.training import workers
    from memeray.training.loop import Loop, Rows
    from memeray.training.objectives import MaskedWords

    site, folder = worksite(settings.precision, settings.cluster, checkpoint, report), reader.pretrained.folder()
    model = site.compute.place(reader.encoder.load_for_dapt(folder))
    rows = Rows(np.flatnonzero(examples.index["maskable"]), row_hashes(examples.index), RayFeed(examples))
    objective = MaskedWords(model, settings.dapt.mask_probability, mask_id(folder), settings.dapt.patch_drop)
    position = Loop(objective, rows, settings.dapt, settings.seed, site).run()
    if workers.rank() == 0:
        with (out / BACKBONE).staged_folder() as path:
            model.save(path, trainable(model))
    return {"rows": len(rows.numbers), "final_loss": position.history[-1]["loss"]} | position.summary()
