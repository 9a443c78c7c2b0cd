"""The pretrained models that the settings name."""

from dataclasses import dataclass

from memeray.data.preprocessing import VILT_SHORT_SIDE, read_config
from memeray.errors import UserError
from memeray.models.encoders import Encoder
from memeray.models.hub import OPEN_CLIP, TRANSFORMERS, Pretrained, find_pretrained
from memeray.stages.demo import DEMO, demo_models
from memeray.stages.pipeline import Pipeline, once
from memeray.store.location import Location


@dataclass(frozen=True)
class Reader:
    """An encoder and its weights."""

    encoder: Encoder
    pretrained: Pretrained


@once
def _find(pipeline: Pipeline, encoder: Encoder, name: str, setting: str) -> Reader:
    folder = str(demo_models(pipeline) / encoder.architecture) if name == DEMO else name
    pretrained = find_pretrained(folder, OPEN_CLIP if encoder.architecture == "dual_encoder" else TRANSFORMERS, setting)
    if encoder.architecture == "vilt" and read_config(pretrained.folder(), "config.json").get("model_type") != "vilt":
        raise UserError(f"{setting}={name} is not a ViLT model. Name one, or use another recipe.")
    return Reader(encoder, pretrained)


def absolute_name(name: str) -> str:
    """What names the same model from any working folder."""
    return str(Location.parse(name)) if name != DEMO and Location.parse(name).is_folder() else name


def student_reader(pipeline: Pipeline) -> Reader:
    student = pipeline.settings.student
    short_side = student.short_side or (VILT_SHORT_SIDE if student.architecture == "vilt" else None)
    encoder = Encoder(student.architecture, short_side, student.top_blocks)
    return _find(pipeline, encoder, student.backbone, "student.backbone")


def teacher_readers(pipeline: Pipeline) -> list[Reader]:
    teacher = pipeline.settings.teacher
    readers = [_find(pipeline, Encoder("dual_encoder", top_blocks=0), teacher.backbone, "teacher.backbone")]
    if teacher.text_encoder and "text" in teacher.members:
        readers.append(_find(pipeline, Encoder("text", top_blocks=0), teacher.text_encoder, "teacher.text_encoder"))
    return readers
