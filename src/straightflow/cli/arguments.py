"""The commands' flags and help texts."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro
from tyro.conf import FlagCreatePairsOff, Positional

from straightflow.config import DataConfig, recipe_options, training
from straightflow.config.inference import (
    INVERSION_NFE,
    BaseModelConfig,
    EvaluationConfig,
    LoadConfig,
    Solver,
)
from straightflow.recipes import RECIPES

Output = Annotated[Path, tyro.conf.arg(aliases=["-o"])]
RunPath = Annotated[Positional[Path], tyro.conf.arg(metavar="RUN")]
DataPath = Annotated[Positional[Path], tyro.conf.arg(metavar="DATA")]
SampleCount = Annotated[int | None, tyro.conf.arg(name="count", aliases=["-n"])]
Switch = FlagCreatePairsOff[bool]
if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[*RECIPES]

Overwrite = Annotated[
    Switch, tyro.conf.arg(help="Allow --out to replace a file that straightflow did not write.")
]
FLAG_ALIASES = {"lr": "learning_rate"}


@dataclass(frozen=True, kw_only=True)
class _RunGroup(training.RunConfig):
    """The method and its budget."""

    recipe: RecipeName = training.RunConfig.recipe


@dataclass(frozen=True, kw_only=True)
class _OptimizationGroup(training.OptimizationConfig):
    """The generator's optimizer. A value that is set applies to every stage."""

    learning_rate: Annotated[float | None, tyro.conf.arg(aliases=["--lr"])] = None


@dataclass(frozen=True, kw_only=True)
class _InputGroup(training.TrainDataConfig):
    """How the training data is read and used."""

    conditional: bool = False
    """Condition on the data's classes, so that sample --label can select one."""


@dataclass(frozen=True, kw_only=True)
class _StudentNetworkGroup(training.NetworkConfig):
    """The student has the teacher's network."""

    init: tyro.conf.Suppress[Path | None] = None


@dataclass(frozen=True, kw_only=True)
class TrainingCommand:
    """Each dataclass field is one group of ``--help``. Its flags have no prefix."""

    out: Output
    """The run directory, for model.safetensors, samples.png and report.html."""
    cond: str | None = None
    """Each example's condition: an array file, a table, a directory of images with the data's file
    names, or the data's own columns or arrays as a,b."""
    run: _RunGroup
    input: _InputGroup
    network: training.NetworkConfig
    optimization: _OptimizationGroup
    execution: training.ExecutionConfig
    stage: recipe_options.StageOptions
    critic: recipe_options.CriticOptions
    pair: recipe_options.PairOptions
    consistency: recipe_options.ConsistencyOptions
    asfm: recipe_options.AsfmOptions
    reflow: recipe_options.ReflowOptions
    dmd: recipe_options.DmdOptions


@dataclass(frozen=True, kw_only=True)
class Train(TrainingCommand):
    """Train a generator. Repeating the command resumes a run that was stopped."""

    data: DataPath
    """A directory of images or shards; an .npy, .npz, CSV, IDX or Parquet file; or a hub name."""


@dataclass(frozen=True, kw_only=True)
class Distill(TrainingCommand):
    """Turn a many-step model into a few-step one. Repeating the command resumes."""

    teacher: Annotated[Positional[Path], tyro.conf.arg(metavar="TEACHER")]
    """A run, a model file, a checkpoint, or a diffusers directory or hub name."""
    data: Path | None = None
    """Its data, with captions for a text teacher. Default: the teacher's own samples."""
    network: _StudentNetworkGroup


@dataclass(frozen=True, kw_only=True)
class Sample(LoadConfig):
    """Draw samples from a model."""

    run: RunPath
    """A run, a model file, a public checkpoint (.pth), or a diffusers directory or hub name."""
    out: Output
    """An .npy, .npz or .csv file, a .png grid, or a directory for PNG files."""
    overwrite: Overwrite = False
    n: SampleCount = None
    """The number of samples. Default: 64, or one per row of --noise, --cond or --prompts."""
    nfe: int | None = None
    """Network calls per sample. Default: the model's own number."""
    seed: int = 0
    """The seed of the noise."""
    noise: Path | None = None
    """An .npy file of initial noise, shaped (N, C, H, W) for images."""
    label: str | None = None
    """The class to draw from a conditional model. Default: the data's class frequencies."""
    cond: Path | None = None
    """A conditional model's inputs: an array file, a table, an image or a directory of images."""
    prompt: str | None = None
    """The prompt for a text model."""
    prompts: Path | None = None
    """A text file with one prompt per line. The samples cycle through them."""
    guidance: float = 1.0
    """The classifier-free guidance scale, for text teachers and conditional flow matching."""
    negative_prompt: str | None = None
    """For a text teacher, what guidance steers away from."""
    size: int | None = None
    """For a text model, the side of the images in pixels. Default: the model's own."""
    solver: Solver | None = None
    """The ODE solver, for a model whose flow is an ODE. Default: euler, or a pipeline's own."""


@dataclass(frozen=True, kw_only=True)
class Edit(LoadConfig):
    run: RunPath
    """Any model that sample reads."""
    out: Output
    """A .png grid, or any other format that sample writes."""
    overwrite: Overwrite = False
    label: str | None = None
    """The images' class, for a conditional model."""
    prompt: str | None = None
    """A description of the images, for a text model."""
    nfe: int | None = None
    """Network calls per image. Default: the model's own number, or more for a curved flow."""


@dataclass(frozen=True, kw_only=True)
class SeededEdit(Edit):
    seed: int = 0
    """The seed of the noise."""


@dataclass(frozen=True, kw_only=True)
class InvertingEdit(Edit):
    inversion_nfe: int = INVERSION_NFE
    """Network calls for inverting an image."""


@dataclass(frozen=True, kw_only=True)
class Invert(InvertingEdit):
    """Find the noise of images. A .png shows their reconstructions."""

    images: Annotated[Positional[Path], tyro.conf.arg(metavar="IMAGES")]
    """An image, or anything that train reads."""
    out: Output
    """An .npy file for sample --noise, or a .png."""


@dataclass(frozen=True, kw_only=True)
class Mix(SeededEdit, InvertingEdit):
    """Join the halves of two images and blend the seam, with a row for each of ASFM's methods."""

    top: Annotated[Positional[Path], tyro.conf.arg(metavar="TOP")]
    """The image for the upper half."""
    bottom: Annotated[Positional[Path], tyro.conf.arg(metavar="BOTTOM")]
    """The image for the lower half."""
    alphas: tuple[float, ...] = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
    """The weight of the joined image's noise in each column."""


@dataclass(frozen=True, kw_only=True)
class Interpolate(SeededEdit, InvertingEdit):
    """Generate a strip between two images, or a grid between four."""

    images: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="IMAGES")] = ()
    """Two or four images. Without any, the endpoints are random samples."""
    frames: int = 8
    """Images along a side."""
    grid: Switch = False
    """Use four random endpoints instead of two."""


@dataclass(frozen=True, kw_only=True)
class Inpaint(SeededEdit):
    """Fill the region of images that a mask marks."""

    images: Annotated[Positional[Path], tyro.conf.arg(metavar="IMAGES")]
    """An image, or anything that train reads."""
    mask: Path
    """An image that is white or transparent in the region to fill, or one per image."""


@dataclass(frozen=True, kw_only=True)
class Eval(EvaluationConfig):
    """Score a model, or saved samples, against data."""

    source: Annotated[Positional[Path], tyro.conf.arg(metavar="RUN|SAMPLES")]
    """Any model that sample reads, or samples in any format that train reads."""
    data: DataPath
    """Anything that train reads, such as a COCO captions file. It is searched for copies."""
    cond: str | None = None
    """Each example's condition, as for train. Each sample is then compared with its example."""
    n: SampleCount = None
    json: Switch = False
    """Print one JSON object."""


@dataclass(frozen=True, kw_only=True)
class Compare:
    """Show several runs in one table and one plot."""

    runs: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="RUN")]
    """Run directories, finished or not."""
    out: Output = Path("compare.png")
    """The plot of their validation scores over time."""
    overwrite: Overwrite = False
    data: Path | None = None
    """Also score each finished run against this data, as eval does."""
    features: str | None = None
    """The feature extractor, as for eval."""
    n: SampleCount = None
    """Samples to score, as for eval."""
    json: Switch = False
    """Print a JSON list, with one object per run."""


@dataclass(frozen=True, kw_only=True)
class Export(BaseModelConfig):
    """Write a diffusers pipeline, an ONNX graph or a LoRA, for use without this library."""

    run: RunPath
    """Any model that sample reads."""
    out: Output
    """A directory for diffusers, an .onnx file, or a .safetensors file for a LoRA alone."""
    overwrite: Overwrite = False
    format: Literal["diffusers", "onnx", "lora"] | None = None
    """The export format. Default: onnx for .onnx, lora for .safetensors, else diffusers."""


@dataclass(frozen=True, kw_only=True)
class Inspect(DataConfig):
    """Show data as training would read it."""

    data: DataPath
    """Anything that train reads."""
    json: Switch = False
    """Print one JSON object."""
    out: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """Write the data, in any format that sample writes. A .png shows the first 256 images."""
    overwrite: Overwrite = False


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Train on a small synthetic image set, in a minute and with no download."""

    out: Output = Path("runs/demo")
    """The run directory."""


@dataclass(frozen=True)
class EditCommands:
    """Edit images with a model: invert, mix, interpolate or inpaint."""


Arguments = Train | Distill | Sample | Eval | Compare | Edit | Export | Inspect | Demo
