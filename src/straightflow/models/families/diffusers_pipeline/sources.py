"""Where a pipeline's weights are: a directory, a repository on the hub, or a single file."""

import json
import logging
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch

from straightflow.errors import StraightflowError, require_package
from straightflow.models.families.diffusers_pipeline.index import (
    PIPELINE_INDEX,
    UNUSED_COMPONENTS,
    PipelineIndex,
    is_bare_unet,
    read_index,
)
from straightflow.storage import hub, pretrained

HUB_HINT = "Check the path, or the name of the diffusers pipeline."
SCHEDULER_FILE = "scheduler_config.json"
CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")
DENOISER_PREFIXES = ("model.diffusion_model.", "joint_blocks.", "double_blocks.")
"""The start of a denoiser's keys in the single files of Stable Diffusion, SD3 and FLUX.1."""
MIN_HALF_PRECISION_BYTES = 2**31
"""A 16-bit denoiser of this size is not converted to float32 as it loads."""

logger = logging.getLogger(__name__)


class DirectorySource:
    """A pipeline in diffusers' directory layout.

    Attributes:
        name: The path or the hub name to show in error messages.
    """

    def __init__(self, directory: Path, name: object, index: PipelineIndex | None = None) -> None:
        self.directory = directory.absolute()
        self.name = name
        self.index = index or read_index(directory, name)

    def find_component(self, name: str) -> Path:
        """Return a component's directory. The earliest pipelines have no subdirectories."""
        return self.directory / name if (self.directory / name).is_dir() else self.directory

    def read_scheduler_config(self) -> dict[str, Any]:
        return json.loads((self.find_component("scheduler") / SCHEDULER_FILE).read_bytes())

    def load_model(self, name: str, model_class: Any) -> Any:
        directory = self.find_component(name)
        if name.startswith("text_encoder"):
            return pretrained.load_transformers_model(
                model_class, directory, "Pass a complete copy.", dtype="auto"
            )
        dtype = pretrained.find_half_dtype(directory, MIN_HALF_PRECISION_BYTES)
        dtype = None if model_class.__name__ == "AutoencoderKL" else dtype
        return pretrained.load_diffusers_model(model_class, directory, dtype or torch.float32)


class BareUnetSource(DirectorySource):
    """A ``UNet2DModel``. Its scheduler's file is beside it, in its pipeline, or absent."""

    def __init__(self, directory: Path, name: object) -> None:
        paths = [directory / SCHEDULER_FILE, directory / "scheduler" / SCHEDULER_FILE]
        paths.append(directory.absolute().parent / "scheduler" / SCHEDULER_FILE)
        self.scheduler_config: dict[str, Any] = {}
        if path := next(filter(Path.exists, paths), None):
            self.scheduler_config = json.loads(path.read_bytes())
        else:
            logger.warning(
                "%s has no %s, so it is read as trained with DDPMScheduler's defaults.",
                name,
                SCHEDULER_FILE,
            )
        scheduler = self.scheduler_config.get("_class_name", "DDPMScheduler")
        index = PipelineIndex("DDPMPipeline", scheduler, {"unet": "UNet2DModel"}, {}, {})
        super().__init__(directory, name, index)

    def read_scheduler_config(self) -> dict[str, Any]:
        return self.scheduler_config


class SingleFileSource(DirectorySource):
    """A checkpoint in its authors' layout, which diffusers converts.

    The file has no configuration, so diffusers infers a repository from its keys and shapes. That
    repository supplies the configuration, the tokenizers, and any network that the file lacks.
    """

    def __init__(self, path: Path) -> None:
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        self.path = path.absolute()
        checkpoint = self._read_checkpoint()
        self.repository_id = fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
        self.hint = (
            f"{path} takes its configuration from it. To use another, convert the file with "
            "diffusers' from_single_file(config=…) and save_pretrained."
        )
        # These empty tensors are the convention by which a fine-tune declares its schedule.
        self.scheduler_changes: dict[str, Any] = {}
        if "v_pred" in checkpoint:
            self.scheduler_changes["prediction_type"] = "v_prediction"
        if "ztsnr" in checkpoint:
            self.scheduler_changes["rescale_betas_zero_snr"] = True
        super().__init__(
            hub.download_snapshot(self.repository_id, CONFIG_PATTERNS, self.hint), path
        )

    def read_scheduler_config(self) -> dict[str, Any]:
        return super().read_scheduler_config() | self.scheduler_changes

    def load_model(self, name: str, model_class: Any) -> Any:
        from diffusers.loaders import single_file

        checkpoint = self._read_checkpoint()  # A conversion consumes its keys.
        matrices = [value for value in checkpoint.values() if getattr(value, "ndim", 0) > 1]
        dtype = max(matrices, key=torch.numel).dtype
        is_large = name != "vae" and self.path.stat().st_size >= MIN_HALF_PRECISION_BYTES
        if not is_large:
            dtype = torch.float32
        elif dtype.itemsize == 1:  # Most kernels reject 8-bit floats.
            dtype = torch.bfloat16
        if name.startswith("text_encoder"):
            is_t5 = model_class.__name__ == "T5EncoderModel"
            is_in_file = single_file.is_clip_model_in_single_file(model_class, checkpoint)
            if not (single_file.is_t5_in_single_file(checkpoint) if is_t5 else is_in_file):
                return self._load_from_repository(name, model_class)
        try:
            net = single_file.load_single_file_sub_model(
                library_name=model_class.__module__.partition(".")[0],
                class_name=model_class.__name__,
                name=name,
                checkpoint=checkpoint,
                pipelines=None,
                is_pipeline_module=False,
                cached_model_config_path=str(self.directory),
                torch_dtype=dtype,
            )
        except single_file.SingleFileComponentError:
            if name != "vae":
                raise ValueError(f"it has no weights for its {name}") from None
            return self._load_from_repository(name, model_class)
        except NotImplementedError:  # Diffusers tried to move a weight that it never loaded.
            net = None
        if net is None or any(weight.is_meta for weight in net.parameters()):
            raise ValueError(f"some weights of its {name} are missing")
        return net.eval()

    def _read_checkpoint(self) -> Any:
        from diffusers.loaders.single_file_utils import load_single_file_checkpoint

        return load_single_file_checkpoint(str(self.path))  # It unpickles only weights.

    def _load_from_repository(self, name: str, model_class: Any) -> Any:
        logger.info("%s has no %s, so that of %s is used.", self.name, name, self.repository_id)
        file_names = hub.list_model_files(self.repository_id) or ()
        if weights := pretrained.select_weights(file_names, name):
            hub.download_snapshot(self.repository_id, weights.names, self.hint)
        return super().load_model(name, model_class)


def is_pipeline_path(path: Path) -> bool:
    if path.is_file():
        return _is_single_file(path)
    return hub.is_repository_id(path) or (path / PIPELINE_INDEX).exists() or is_bare_unet(path)


def open_source(path: Path) -> DirectorySource:
    directory = download_pipeline(path.as_posix()) if hub.is_repository_id(path) else path
    require_package("diffusers", "A diffusers model")
    if directory.is_file():
        return SingleFileSource(path)
    return (BareUnetSource if is_bare_unet(directory) else DirectorySource)(directory, path)


def download_pipeline(repository_id: str) -> Path:
    """Return the pipeline's cached directory. An unsupported pipeline's weights are not fetched."""
    try:
        directory = hub.download_file(repository_id, HUB_HINT, PIPELINE_INDEX).parent
    except StraightflowError:
        with suppress(StraightflowError):
            if is_bare_unet(hub.download_file(repository_id, HUB_HINT, "config.json").parent):
                return pretrained.download_diffusers_model(repository_id, HUB_HINT, SCHEDULER_FILE)
        raise
    index = read_index(directory, repository_id)
    require_package("diffusers", "A diffusers model")
    import diffusers

    file_names = hub.list_model_files(repository_id)
    if file_names is None:  # Offline, any variant that is in the cache serves.
        return directory
    selections = (pretrained.select_weights(file_names, name) for name in index.models)
    weights = [files for files in selections if files]
    if not weights and (files := pretrained.select_weights(file_names)):  # No subdirectories.
        weights = [files]
    variant = next((files.variant for files in weights if files.variant), None)
    # A concrete class keeps diffusers from resolving the one that the repository names.
    pipeline_class = getattr(diffusers, index.architecture_name or "DDPMPipeline")
    skipped = dict.fromkeys(UNUSED_COMPONENTS)
    with hub.translate_hub_errors(repository_id, HUB_HINT):
        directory = Path(
            pipeline_class.download(
                repository_id, variant=variant, trust_remote_code=False, **skipped
            )
        )
    # Diffusers fetches one format and one variant, which not every component may have.
    missing = [name for files in weights for name in files.names if not (directory / name).exists()]
    return hub.download_snapshot(repository_id, missing, HUB_HINT) if missing else directory


def _is_single_file(path: Path) -> bool:
    """Judge by the keys. No tensor is read, and nothing is unpickled."""
    with suppress(OSError, safetensors.SafetensorError, zipfile.BadZipFile):
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return any(key.startswith(DENOISER_PREFIXES) for key in file.keys())  # noqa: SIM118
        if path.suffix == ".ckpt":
            with zipfile.ZipFile(path) as archive:
                pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                return any(DENOISER_PREFIXES[0].encode() in archive.read(n) for n in pickles)
    return False
