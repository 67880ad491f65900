"""Defines the options of `hsvt train`, and the paper's recipes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from hsvt_deploy.analysis.protocols import ProtocolName
from hsvt_deploy.events.noise import MAX_BACKGROUND_HZ, MAX_HOT_SHARE
from hsvt_deploy.events.readers.columns import TimeUnit
from hsvt_deploy.events.readers.formats import ReadOptions
from hsvt_deploy.model.config import ModelConfig
from hsvt_deploy.options import AnyCase, CommaList
from hsvt_deploy.spec import MAX_CLASSES, CheckedSize
from hsvt_deploy.user_code import ModelCode, code_name

DEFAULT_WINDOW_MS = 50
_LEARNING_RATE = 6e-3

_PAPER_BATCH = {"tiny": 8, "small": 4, "base": 4}
_PAPER = {
    "steps": 400_000,
    "clip_frames": 21,
    "stream_clips": 1000,
    "crop_steps": 0,
    "zoom": 1.5,
    "stretch": 1,
    "overlay": 0,
    "drop_events": 0,
    "noise_hz": 0,
    "hot_pixels": 0,
    "noise_filter": False,
    "optimizer": "adamw",
    "warmup": 0.005,
    "weight_decay": 0,
    "average_steps": 0,
    "layer_scale": 1e-5,
    "validate_every": 10_000,
}
RECIPES: dict[str, dict[str, Any]] = {
    "gen1": {
        **_PAPER,
        "window_ms": 50,
        "sensor": "304x240",
        "classes": ("car", "pedestrian"),
        "protocol": "gen1",
        "attention_split": 1,
        "min_box_side": 10,
        "min_box_diagonal": 30,
    },
    # These are RVT's settings, for every size.
    "1mpx": {
        **_PAPER,
        "window_ms": 50,
        "sensor": "1280x720",
        "downsample": 2,
        "classes": ("pedestrian", "two-wheeler", "car"),
        "drop_other_classes": True,
        "protocol": "1mpx",
        "attention_split": 2,
        "min_box_side": 5,
        "label_hz": 10,
        "clip_frames": 5,
        "batch": 24,
        "learning_rate": 3.46e-4,
    },
    "fall": {**_PAPER, "window_ms": 200, "classes": ("no-fall", "fall"), "protocol": "coco"},
}


class TrainOptions(ModelConfig):
    """The defaults suit a short run on a small dataset."""

    out: Path = Field(Path("run"), description="Folder for the run.")
    resume: bool = Field(False, description="Continue the run in --out, with the options it was started with.")
    overwrite: bool = Field(False, description="Replace the run in --out.")
    recipe: Annotated[Literal["gen1", "1mpx", "fall"], AnyCase] | None = Field(
        None, description="Start from the paper's settings for this dataset and --size."
    )
    model: ModelCode | None = Field(
        None,
        description="Train a variant of HsVT: FILE.py:NAME, where NAME(config, classes) builds it. Runs that code.",
    )
    init: Path | None = Field(None, description="Start from the weights of an HsVT or RVT checkpoint.")
    teacher: Path | None = Field(None, description="Learn from this checkpoint: its weights and its predictions.")
    teacher_steps: int = Field(0, ge=0, description="First train a teacher for this many steps: the paper's model.")

    firing_penalty: float = Field(0, ge=0, description="Weight in the loss of the synaptic operations for each MAC.")
    firing_target: float = Field(0, ge=0, le=1, description="A layer's firing rate up to which it pays no penalty.")
    quantize: bool = Field(False, description="Train with the circuits' weights rounded to Loihi's 8 bits.")

    window_ms: float | None = Field(
        None, ge=0.001, le=60_000, description=f"Length of a window.  [default: the data's, else {DEFAULT_WINDOW_MS}]"
    )
    sensor: CheckedSize | None = Field(None, description="Sensor size, where the recordings do not state it.")
    time_unit: TimeUnit | None = Field(None, description=ReadOptions.model_fields["time_unit"].description)
    downsample: int | None = Field(None, ge=1, le=8, description="Use every n-th pixel.  [default: the data's, else 1]")
    classes: Annotated[tuple[str, ...], CommaList] | None = Field(
        None, min_length=1, max_length=MAX_CLASSES, description="Class names, in the order of their ids."
    )
    drop_other_classes: bool = Field(False, description="Ignore labels beyond --classes, which are otherwise an error.")
    min_box_side: float = Field(0, ge=0, description="Train on no box with a shorter side, in the sensor's pixels.")
    min_box_diagonal: float = Field(0, ge=0, description="Train on no box with a shorter diagonal.")
    label_hz: float = Field(0, ge=0, description="Use at most this many labelled frames a second; 0 uses all.")
    protocol: ProtocolName = Field("coco", description="How validation is scored.")

    steps: int = Field(1500, ge=1, description="Optimiser steps.")
    batch: int = Field(4, ge=1, description="Clips a step in each process; half continue streams.")
    clip_frames: int = Field(4, ge=1, description="Windows in a clip; gradients reach no further back.")
    stream_clips: int = Field(8, ge=1, description="Most clips that a stream runs before it starts elsewhere.")
    learning_rate: float = Field(
        _LEARNING_RATE, gt=0, description="Peak of the one-cycle schedule; with --init a tenth."
    )
    warmup: float = Field(0.05, ge=0, lt=1, description="Share of the steps over which the learning rate rises.")
    weight_decay: float = Field(0.1, ge=0, description="Decay of weight matrices.")
    optimizer: Annotated[Literal["adamw", "muon"], AnyCase] = Field(
        "muon", description="Optimiser of the weight matrices."
    )
    average_steps: int = Field(200, ge=0, description="Validate and save a moving average over this many steps.")
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = Field(
        "auto", description="Arithmetic; auto is mixed precision where the hardware has it."
    )

    crop: CheckedSize = Field("160x128", validate_default=True, description="Size of the training crops.")  # type: ignore[assignment]
    crop_steps: float = Field(0.95, ge=0, le=1, description="Share of the steps on crops; the rest see whole frames.")
    flip: bool = Field(True, description="Mirror half of the clips.")
    zoom: float = Field(1.6, ge=1, le=4, description="Largest factor by which clips are zoomed in or out.")
    zoom_out: float | None = Field(None, ge=1, le=4, description="Another limit for zooming out.  [default: --zoom]")
    reverse_time: bool = Field(False, description="Play half of the clips backwards. Not for actions, such as falls.")
    stretch: float = Field(1.2, ge=1, le=2, description="Largest factor by which the aspect ratio changes.")
    overlay: float = Field(0.8, ge=0, le=1, description="Share of the clips that get a second clip's events added.")
    drop_events: float = Field(0.5, ge=0, lt=1, description="Largest share of a clip's counts that are dropped.")
    noise_hz: float = Field(
        10, ge=0, le=MAX_BACKGROUND_HZ, description="Most noise added to a clip, in events a pixel a second."
    )
    hot_pixels: float = Field(0.003, ge=0, le=MAX_HOT_SHARE, description="Largest share of pixels that are made hot.")
    noise_filter: bool = Field(True, description="Filter background noise, in training and wherever the model runs.")

    validate_every: int | None = Field(None, ge=1, description="Steps between validations.  [default: a fifth of all]")
    save_every: int = Field(100, ge=1, description="Steps between saves for --resume.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the sampling and the augmentation.")
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field("auto", description="Where to train.")
    fused: bool = Field(True, description="On a GPU, fuse the neurons and LSTMs, and replay steps as CUDA graphs.")
    workers: int | None = Field(
        None, ge=0, description="Processes that load data.  [default: none on a CPU, the spare cores on a GPU]"
    )

    @field_serializer("model", when_used="json-unless-none")
    def _name_the_code(self, code: ModelCode) -> str:
        return code_name(code)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_recipe(cls, given: dict[str, Any]) -> dict[str, Any]:
        recipe = RECIPES.get(str(given.get("recipe")).lower())
        if recipe is None:
            return {"learning_rate": _LEARNING_RATE / 10} | given if given.get("init") else given
        batch = _PAPER_BATCH.get(str(given.get("size", "tiny")).lower(), 1)
        return {"batch": batch, "learning_rate": 2e-4 * (batch / 8) ** 0.5} | recipe | given

    @model_validator(mode="after")
    def _check_flags(self) -> Self:
        if self.resume and self.overwrite:
            raise ValueError("resume and overwrite exclude each other")
        if self.teacher_steps and self.teacher:
            raise ValueError(
                "teacher and teacher-steps exclude each other; to use the checkpoint, set teacher-steps to 0"
            )
        if self.teacher_steps and self.init:
            raise ValueError("teacher-steps trains a teacher from scratch; with init, set it to 0 and name a teacher")
        if self.firing_target and not self.firing_penalty:
            raise ValueError("firing-target has no effect without a firing-penalty; give one, or set the target to 0")
        return self

    def for_teacher(self, out: Path) -> "TrainOptions":
        """Return the options that train the paper's model of this size, with this run's data and schedule."""
        split = RECIPES.get(self.recipe or "", {}).get("attention_split", 1)
        # A teacher is at least as wide as its student, who starts from its weights.
        paper = ModelConfig(
            size=self.size, width=max(self.width, 1), attention_split=split, layer_scale=self.layer_scale
        )
        plain = {"firing_penalty": 0.0, "firing_target": 0.0, "quantize": False, "teacher_steps": 0, "model": None}
        return self.model_copy(update=dict(paper) | plain | {"out": out, "steps": self.teacher_steps})

    def architecture(self) -> ModelConfig:
        return ModelConfig(**self.model_dump(include=set(ModelConfig.model_fields)))
