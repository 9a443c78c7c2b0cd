"""Every setting, with its range. The defaults are the paper's method."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Precision = Literal["auto", "bf16", "float32", "int8"]
Architecture = Literal["vilt", "dual_encoder", "text"]
HeadKind = Literal["linear", "mlp"]
Member = Literal["alignment", "text", "neighbours", "contrastive"]
Arm = Literal["full", "bitfit", "transfer", "dapt", "ungated", "gated", "pool"]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: tuple(map(str, given if isinstance(given, list | tuple) else [given]))),
    Field(min_length=1),
]
"""One may be given bare."""

MAX_CLASSES = 100
VILT_SHORT_SIDE = 256
TEXT_TOKENS = 128

ROLE_KEYS = ("data.holdout", "data.fold", "data.label_share", "data.label_noise")
"""They decide each row's role and label."""
DATA_NAMES = ("data.source", "data.images", "dapt.data", "teacher.soft_labels", "distill.unlabelled")
MODEL_NAMES = ("student.backbone", "student.start_from", "teacher.backbone", "teacher.text_encoder")
# So that a store keeps its DAPT and its students when an option that they did not use is added.
_KEYED_ONLY_WHEN_SET = ("dapt.patch_drop", "student.patch_drop")
_NAMES = {*DATA_NAMES, *MODEL_NAMES}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Optimisation(Section):
    """What the one training loop needs, whatever it trains."""

    epochs: int = Field(default=10, ge=1)
    """Most passes over the training rows."""
    batch_size: int = Field(default=32, ge=1)
    """Rows per update, over all workers together."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Peak rate of AdamW. Unset, it is 1e-3, or 2e-5 for full tuning."""
    warmup: float = Field(default=0.1, ge=0, lt=1)
    """Share of the steps over which the rate rises; it then falls linearly to zero."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decay, on matrices only."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or 1e-3


class Data(Section):
    source: str | None = None
    """The dataset: a table, a folder or a zip, or `demo`. `--data` sets it."""
    text_column: str | None = None
    """This and the next five: unset, a column with a usual name; `none`, no column."""
    image_column: str | None = None
    ocr_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    split_column: str | None = None
    images: str | None = None
    """The folder or zip that a table's picture paths start from. Unset, the table's own folder."""
    positive: Words | None = None
    """The harmful labels. Unset, they must be evident."""
    classes: Words | None = Field(default=None, max_length=MAX_CLASSES)
    """Every label, each as a class of its own. Unset, those of the data, where it has more than two."""
    pictures: bool = True
    """Without them, and without `ocr`, posts with the same words are copies, and one with no words is unlabelled."""
    ocr: bool = False
    """Read the words on each picture that comes without them."""
    holdout: float = Field(default=0.1, ge=0, le=0.5)
    """Share of the training split held out when the source has no labelled test split."""
    fold: int | None = Field(default=None, ge=0)
    """Hold out this share of the training split, counted from 0, even where there is a test split."""
    label_share: float = Field(default=1.0, gt=0, le=1)
    """For studies: the share of training rows that keep their labels. The rest count as unlabelled."""
    label_noise: float = Field(default=0.0, ge=0, lt=0.5)
    """For studies: the share of those that are given a wrong label."""

    @property
    def reads_pictures(self) -> bool:
        return self.pictures or self.ocr

    @property
    def describes_a_table(self) -> bool:
        return bool(self.images or self.positive or any(own for name, own in self if name.endswith("_column")))


class Dapt(Optimisation):
    data: str | None = None
    """The corpus, of which the training split is used. Unset, the student's training rows."""
    epochs: int = Field(default=3, ge=0)
    """Passes over the corpus. 0 skips DAPT."""
    learning_rate: float = Field(default=5e-5, gt=0)
    """Peak rate of AdamW."""
    mask_probability: float = Field(default=0.15, gt=0, le=1)
    """Chance that a token is masked."""
    patch_drop: float = Field(default=0.0, ge=0, lt=1)
    """Share of each picture's patches that is left out, afresh each epoch."""


class Teacher(Optimisation):
    soft_labels: str | None = None
    """Another model's logits, as JSON Lines. No teacher is then fitted."""
    backbone: Words | None = ("timm/vit_large_patch14_clip_224.openai",)
    """Frozen open_clip models, as hub names or folders. Unset, the teacher reads only text."""
    text_encoder: Words | None = ("FacebookAI/roberta-base",)
    """Frozen Transformers encoders, each under a text classifier. Unset, the backbones' text towers."""
    max_tokens: int = Field(default=TEXT_TOKENS, ge=8, le=8192)
    """Of a text, for the text encoder."""
    members: tuple[Member, ...] = Field(default=("alignment", "text"), min_length=1)
    """Whose logits are combined. Each encoder gets its own."""
    weights: Literal["equal", "fitted"] = "equal"
    """Average the members, or weight them by how they do on rows that they were not fitted on."""
    folds: int = Field(default=1, ge=1, le=20)
    """With more than one, each training row is scored by members fitted on the other folds."""
    neighbours: int = Field(default=20, ge=1)
    """How many labelled training memes vote."""
    epochs: int = Field(default=20, ge=1)
    """Most passes over the training rows, for each head."""
    batch_size: int = Field(default=64, ge=1)
    """Rows per update."""
    patience: int = Field(default=3, ge=1)
    """Epochs without a better validation AUROC before a head stops."""


class Student(Optimisation):
    architecture: Architecture = "vilt"
    """What kind of model the backbone is."""
    backbone: str = "dandelin/vilt-b32-mlm"
    """The pretrained model: a hub name or a folder."""
    start_from: str | None = None
    """A memeray model, whose tuned backbone takes that one's place under a new head."""
    head: HeadKind = "linear"
    """`linear` is Table 3's head, `mlp` is Eq. 3's."""
    head_width: int | None = Field(default=None, ge=1)
    """Of the `mlp` head's hidden layer. Unset, as wide as its input."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the head's input."""
    patch_drop: float = Field(default=0.0, ge=0, lt=1)
    """Share of each picture's patches that training leaves out, afresh each epoch. Scoring reads them all."""
    tuning: Literal["bitfit", "full"] = "bitfit"
    """Train biases, LayerNorms and the head, or every weight."""
    top_blocks: int | None = Field(default=None, ge=0)
    """Not for ViLT: tune only this many blocks of each tower, and compute the rest once. Unset, all of them."""
    short_side: int | None = Field(default=None, ge=32, le=1024)
    """The picture's shorter side, in pixels. Unset, 256 for ViLT, and a dual encoder's own size."""
    max_tokens: int | None = Field(default=None, ge=8, le=8192)
    """For a text encoder, where unset is 128, or for CLIP."""
    max_steps: int | None = Field(default=None, ge=1)
    """Only the whole epochs that fit in this many updates are run, but at least one."""
    patience: int = Field(default=3, ge=1)
    """Epochs without a better validation AUROC before training stops, once distillation has had its full weight."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """For the student alone, so that another one reuses DAPT and the teacher. Unset, `seed`."""

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-5 if self.tuning == "full" else 1e-3)


class Distill(Section):
    tau: float = Field(default=0.7, ge=0, le=1)
    """τ: the teacher's confidence from which a row is distilled."""
    temperature: float = Field(default=2.0, gt=0)
    """T, applied to both the teacher's and the student's logits."""
    weight: float = Field(default=0.5, ge=0)
    """λ. At 0 no teacher is run."""
    ramp_epochs: int = Field(default=2, ge=0)
    """Epochs over which λ comes into force."""
    unlabelled: str | None = None
    """A dataset whose training split the teacher labels for the student. It may be the task's own."""


class Sweep(Section):
    seeds: int = Field(default=3, ge=2, le=100)
    """Fresh seeds on which the best settings and the control are run again."""


class Ablate(Section):
    arms: tuple[Arm, ...] | None = Field(default=None, min_length=1)
    """Unset, every one that the settings allow."""
    seeds: int = Field(default=3, ge=2, le=100)
    """Runs of each arm."""
    folds: bool = False
    """Each seed holds out another share of the training split."""
    full_learning_rate: float | None = Field(default=None, gt=0)
    """For the `full` arm, which BitFit's would wreck. Unset, 2e-5."""
    probe_c: float | None = Field(default=None, gt=0)
    """scikit-learn's C, for the probe. Unset, the best out of fold."""


class Report(Section):
    slices: tuple[str, ...] | None = None
    """Columns to give metrics by, and to guard in promotion. Unset, every column with few values."""
    false_positive_rate: float = Field(default=0.05, gt=0, lt=1)
    """Recall is also given at this rate."""
    show_memes: bool = False
    """Put the worst mistakes' pictures and captions in the page, blurred until clicked."""


class Promote(Section):
    """The gates that a model must pass to become the champion."""

    min_rows: int = Field(default=100, ge=2)
    """Held-out memes that neither model has seen. A tenth of this many are needed of each class."""
    min_auroc: float = Field(default=0.6, ge=0, le=1)
    """A floor, which holds for the first champion too."""
    min_gain: float = Field(default=0.0, ge=-1, le=1)
    """The 95% interval of the gain in AUROC over the champion must lie above this."""
    max_calibration_error: float = Field(default=0.15, ge=0, le=1)
    """A ceiling."""
    max_slice_drop: float = Field(default=0.05, ge=0, le=1)
    """No slice may fall further than this below the champion, where chance does not explain the fall."""


class Cluster(Section):
    """Resources. They change a result only by rounding, so no artifact's key includes them."""

    workers: int | None = Field(default=None, ge=1)
    """Training workers, and actors in batch inference. Unset, one per GPU, or one on CPUs."""
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    """Unset, 1 where the cluster shows a GPU."""
    parallel_trials: int | None = Field(default=None, ge=1)
    """Trials of a sweep at a time, each with its own `workers`. Unset, as many as fit the GPUs, or up to 4 on CPUs."""
    decoders: int | None = Field(default=None, ge=0)
    """One-CPU tasks that decode pictures for batch inference. Unset, every CPU that GPU workers leave free."""
    micro_batch: int = Field(default=32, ge=1)
    """Most rows in one forward pass; a CPU takes fewer where that is quicker. The rest of a batch is accumulated."""
    rows_in_process: int = Field(default=2000, ge=0)
    """`predict` spreads more rows than this over the cluster, if there is one or `workers` is set."""
    checkpoint_seconds: float = Field(default=300, ge=0)
    """Time between checkpoints within an epoch. Every epoch also ends with one."""


class Settings(Section):
    name: str = Field(default="memeray", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """The MLflow experiment and the registered model."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides initial weights, row order, masks and dropout. It does not move the held-out rows."""
    precision: Precision = "auto"
    """Of the matrix products. `auto` is bf16 where the device has it; `int8` also rounds frozen ones, with VNNI."""
    data: Data = Data()
    dapt: Dapt = Dapt()
    teacher: Teacher = Teacher()
    student: Student = Student()
    distill: Distill = Distill()
    sweep: Sweep = Sweep()
    ablate: Ablate = Ablate()
    report: Report = Report()
    promote: Promote = Promote()
    cluster: Cluster = Cluster()

    @property
    def student_seed(self) -> int:
        return self.seed if self.student.seed is None else self.student.seed

    def value(self, key: str) -> Any:
        return attrgetter(key)(self)

    def of_the_model(self) -> dict[str, Any]:
        """Nested, and without the sections that change no student."""
        return self.model_dump(mode="json", exclude={"cluster", "sweep", "ablate", "report", "promote"})

    def pick(self, *keys: str) -> dict[str, Any]:
        """These settings, or whole sections, by dotted key: what an artifact's key covers."""
        picked = {key: value for key, value in self._under(keys).items() if key not in _NAMES}
        return {key: value for key, value in picked.items() if value or key not in _KEYED_ONLY_WHEN_SET}

    def names(self, *keys: str) -> dict[str, Any]:
        """What `pick` leaves out: the names of data and models, which count by their content."""
        return {key: value for key, value in self._under(keys).items() if key in _NAMES}

    def named(self) -> list[str]:
        """Every dataset and model that the settings name."""
        values = filter(None, self._under(tuple(_NAMES)).values())
        return [name for value in values for name in (value if isinstance(value, list) else [value])]

    def _under(self, keys: tuple[str, ...]) -> dict[str, Any]:
        flat = flatten(self.model_dump(mode="json"))
        return {key: value for key, value in flat.items() if key in keys or key.partition(".")[0] in keys}

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.student.architecture == "dual_encoder" and (self.dapt.data or self.dapt.epochs):
            raise ValueError("The dual encoder has no DAPT. Leave dapt.data unset and dapt.epochs=0, or use ViLT.")
        if self.student.architecture == "vilt" and self.student.top_blocks is not None:
            raise ValueError("student.top_blocks is not for ViLT, which tunes every block. Leave it unset.")
        unread = {"text": "student.short_side", "vilt": "student.max_tokens"}.get(self.student.architecture)
        if unread and self.value(unread):
            raise ValueError(f"{unread} is not for student.architecture={self.student.architecture}. Leave it unset.")
        if self.dapt.patch_drop and self.student.architecture != "vilt":
            raise ValueError("dapt.patch_drop is for ViLT. Leave it at 0.")
        tunes_patches = {"vilt": True, "dual_encoder": self.student.top_blocks}.get(self.student.architecture)
        if self.student.patch_drop and not tunes_patches:
            raise ValueError("student.patch_drop is for ViLT, or a dual encoder with top_blocks above 0. Set it to 0.")
        if not self.teacher.backbone and (self.teacher.members != ("text",) or not self.teacher.text_encoder):
            raise ValueError("Without teacher.backbone, set teacher.members=[text] and name a teacher.text_encoder.")
        if self.data.classes and (self.data.positive or len(self.data.classes) < 3):
            raise ValueError("data.classes is for three classes or more. For two, set data.positive alone.")
        sees_pictures = self.student.architecture != "text" or (self.teacher.backbone and self.distill.weight)
        if sees_pictures and not self.data.pictures:
            raise ValueError("The student or the teacher reads pictures. Set data.pictures=true.")
        if ((self.data.fold or 0) + 1) * self.data.holdout > 1.001 or (self.data.fold and not self.data.holdout):
            raise ValueError(f"With data.holdout={self.data.holdout}, there is no fold {self.data.fold}.")
        if self.student.start_from and self.dapt.epochs:
            raise ValueError(
                "A trained student has no masked-language head. With student.start_from, set dapt.epochs=0."
            )
        if self.dapt.data and not self.dapt.epochs:
            raise ValueError("dapt.data is set, but dapt.epochs=0 skips DAPT. Change one of them.")
        if len(set(self.teacher.members)) < len(self.teacher.members):
            raise ValueError("teacher.members names a member twice. Name each once.")
        return self
