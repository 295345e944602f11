"""The edit commands: reading images at a model's size, and arranging the results in a grid."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from straightflow import editing
from straightflow.cli.arguments import Edit, Inpaint, Interpolate, Invert, Mix
from straightflow.cli.sampling import load_model_and_condition
from straightflow.config import DataConfig
from straightflow.data import read_data
from straightflow.data.outputs import check_output, check_output_overlap, write_samples
from straightflow.errors import StraightflowError
from straightflow.models.model import Model

MAX_GRID_COLUMNS = 16


def run_edit(arguments: Edit) -> None:
    model, cond = load_model_and_condition(arguments)
    if not model.spec.data.is_image:
        raise StraightflowError(f"{arguments.run} generates plain data, and edit is for images.")
    values = [value for name, value in vars(arguments).items() if name not in ("run", "out")]
    values = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    out = check_output_overlap(arguments.out, *(item for item in values if isinstance(item, Path)))
    check_output(out, 0, is_image=True, overwrite=arguments.overwrite)
    is_grid = out.suffix.lower() == ".png"
    max_count = MAX_GRID_COLUMNS if is_grid else None
    option_names = ("nfe", "seed", "inversion_nfe")
    options: dict[str, Any] = {k: v for k, v in vars(arguments).items() if k in option_names}
    options["cond"] = cond

    match arguments:
        case Invert():
            if not is_grid and out.suffix.lower() not in (".npy", ".npz"):
                raise StraightflowError(f"Cannot write noise to {out}. Give an .npy or .png file.")
            images = _read_images(arguments.images, model)[:max_count]
            noise = editing.invert(model, images, **options)
            if not is_grid:
                write_samples(noise.numpy(), out, is_image=False, overwrite=arguments.overwrite)
                print(f"Wrote the noise of {len(noise):,} images to {out}.")
                return
            reconstructions = editing.redraw(model, noise, cond=cond, nfe=arguments.nfe)
            rows = np.stack([images, reconstructions.numpy()])
        case Mix():
            top, bottom = (_read_image(path, model) for path in (arguments.top, arguments.bottom))
            rows = editing.mix(model, top, bottom, arguments.alphas, **options).numpy()
            if is_grid:
                joined = editing.join_halves(top, bottom)
                rows = np.concatenate([[[top, joined], [bottom, joined]], rows], 1)
        case Interpolate():
            ends: Any = 4 if arguments.grid else 2
            if arguments.images:
                ends = np.concatenate([_read_images(path, model) for path in arguments.images])
                if arguments.grid and len(ends) != 4:
                    raise StraightflowError("A grid has four corners. Give four images, or none.")
            rows = editing.interpolate(model, ends, arguments.frames, **options).numpy()
        case Inpaint():
            images = _read_images(arguments.images, model)[:max_count]
            mask = _read_images(arguments.mask, model, "L")[:max_count] > 127
            rows = editing.inpaint(model, images, mask[..., 0], **options).numpy()[None]
            if is_grid:
                rows = np.stack([images, np.where(mask, np.uint8(128), images), rows[0]])
    write_samples(
        rows.reshape(-1, *rows.shape[2:]),
        out,
        is_image=True,
        columns=rows.shape[1],
        overwrite=arguments.overwrite,
    )
    print(f"Wrote {out}.")


def _read_images(path: Path, model: Model, mode: str | None = None) -> np.ndarray:
    """Return images at the model's size, with its channels unless a Pillow ``mode`` is given."""
    height, width, channel_count = model.spec.data.sample_shape
    values = read_data(
        path, DataConfig(size=height if height == width else None, kind="images")
    ).values
    if values.shape[1:3] != (height, width):
        raise StraightflowError(f"{path} must be {width} pixels wide and {height} high.")
    mode = mode or ("L" if channel_count == 1 else "RGB")
    images = (Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in values)
    return np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])


def _read_image(path: Path, model: Model) -> np.ndarray:
    images = _read_images(path, model)
    if len(images) != 1:
        raise StraightflowError(f"{path} holds {len(images):,} images. Give one.")
    return images[0]
