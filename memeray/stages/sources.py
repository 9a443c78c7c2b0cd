"""From the settings to a dataset as the user has it."""

from memeray.config.settings import Data
from memeray.data.ocr import OcrRule, ocr_version
from memeray.data.recognise import open_source, with_columns_of
from memeray.data.source import Source
from memeray.errors import UserError
from memeray.stages.demo import DEMO, demo_memes
from memeray.stages.pipeline import Pipeline, once_for_the_data
from memeray.store.location import Location


def full_name(uri: str | None) -> str:
    """What names the same data from any working folder."""
    if uri is None:
        raise UserError("No data is named. Pass --data with the dataset's table, folder or zip.")
    return uri if uri == DEMO else str(Location.parse(uri))


def full_names(data: Data) -> dict[str, str | None]:
    return {"source": full_name(data.source), "images": data.images and full_name(data.images)}


@once_for_the_data
def find_source(pipeline: Pipeline, uri: str | None, labelled: bool = True) -> Source:
    """`data.*` describes the task's data. A corpus or a pool has its columns or usual ones, and needs no labels."""
    name, task = str(demo_memes(pipeline)) if uri == DEMO else full_name(uri), pipeline.settings.data
    if task.source and full_name(uri) == full_name(task.source):
        return open_source(name, task, labelled)
    return open_source(name, with_columns_of(task, Data(pictures=task.reads_pictures), name), labelled=False)


def ocr_rule(pipeline: Pipeline, uri: str | None, labelled: bool = True, model_reads: bool = False) -> OcrRule | None:
    """Which of the data's pictures are read, if the settings ask for OCR or the model was trained with it."""
    if not (pipeline.settings.data.ocr or model_reads):
        return None
    ocr_version()
    return find_source(pipeline, uri, labelled).overlaid or "without_ocr_text"
