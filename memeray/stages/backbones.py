"""The pretrained models that the settings name."""

from dataclasses import dataclass

from memeray.config.settings import TEXT_TOKENS, VILT_SHORT_SIDE, Student
from memeray.data.preprocessing import Preprocessor, read_config
from memeray.errors import UserError
from memeray.inference.saved import BACKBONE
from memeray.models.encoders import Encoder
from memeray.models.hub import Pretrained, find_pretrained
from memeray.stages.demo import DEMO, demo_models
from memeray.stages.pipeline import Pipeline, once_for_the_data
from memeray.stages.saved_models import starting_model
from memeray.store.location import Location


@dataclass(frozen=True)
class Reader:
    """An encoder and its weights."""

    encoder: Encoder
    pretrained: Pretrained


@once_for_the_data
def _find(pipeline: Pipeline, encoder: Encoder, name: str, setting: str, needs_weights: bool = True) -> Reader:
    folder = str(demo_models(pipeline) / encoder.architecture) if name == DEMO else name
    pretrained = find_pretrained(folder, encoder.format, setting, needs_weights)
    is_vilt = read_config(pretrained.folder(needs_weights), encoder.format.config).get("model_type") == "vilt"
    if is_vilt != (encoder.architecture == "vilt"):
        raise UserError(
            f"{setting}={name} is {'' if is_vilt else 'not '}a ViLT model. Name another, or another recipe."
        )
    return Reader(encoder, pretrained)


def absolute_name(name: str) -> str:
    """What names the same model from any working folder."""
    return str(Location.parse(name)) if name != DEMO and Location.parse(name).is_folder() else name


def student_encoder(student: Student) -> Encoder:
    """With its defaults spelt out, so that a saved model does not change when they do."""
    short_side = student.short_side or (VILT_SHORT_SIDE if student.architecture == "vilt" else None)
    max_tokens = student.max_tokens or (TEXT_TOKENS if student.architecture == "text" else None)
    return Encoder(student.architecture, short_side, student.top_blocks, max_tokens)


def student_reader(pipeline: Pipeline, needs_weights: bool = True) -> Reader:
    student, start = pipeline.settings.student, starting_model(pipeline)
    name = str(start.folder / BACKBONE) if start else student.backbone
    return _find(pipeline, student_encoder(student), name, "student.backbone", needs_weights)


def student_preprocessor(pipeline: Pipeline) -> Preprocessor:
    """For which no weights are downloaded."""
    reader = student_reader(pipeline, needs_weights=False)
    return reader.encoder.preprocessor(reader.pretrained.folder(needs_weights=False))


def teacher_readers(pipeline: Pipeline) -> list[tuple[str, Reader]]:
    """Each with the ending of its embeddings' and its members' names: none for the first of a kind, then `_2`."""
    teacher = pipeline.settings.teacher
    text_encoders = teacher.text_encoder if "text" in teacher.members else None
    kinds = (
        ("teacher.backbone", teacher.backbone, Encoder("dual_encoder", top_blocks=0)),
        ("teacher.text_encoder", text_encoders, Encoder("text", top_blocks=0, max_tokens=teacher.max_tokens)),
    )
    return [
        (f"_{number}" * (number > 1), _find(pipeline, encoder, name, setting))
        for setting, names, encoder in kinds
        for number, name in enumerate(names or (), start=1)
    ]
