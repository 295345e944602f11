"""Decoding images of any mode and size into one uint8 array."""

import io
import itertools
import re
import statistics
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from straightflow.config import DataConfig
from straightflow.data.dataset import LoadedData
from straightflow.data.intensity import IntensityRange, choose_intensity_range
from straightflow.data.memmap import allocate_array, map_chunks, release_pages
from straightflow.errors import StraightflowError

BATCH_SIZE = 256
MIN_PIXELS_FOR_THREADS = 128 * 128
"""Below this size the interpreter's overhead exceeds the decoder's work, and threads contend."""
EXECUTABLE_FORMATS = ("EPS", "IPTC")
"""Pillow can pass the content of these to a PostScript interpreter."""
DECODE_ERRORS = (
    EOFError,
    IndexError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    Image.DecompressionBombError,
)
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The operation that makes an image upright, for each EXIF orientation."""
COLOR_16_BIT_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")


class ImageSource(NamedTuple):
    """An image that is not yet decoded, and its name in error messages."""

    name: str
    content: Path | bytes | Callable[[], bytes] | Image.Image


type ImageSources = Callable[[], Iterable[ImageSource]]
"""Returns a new iterator over the same images at each call."""
type IntensityRanges = dict[bool, IntensityRange]
"""The range of the floating-point images under True, and of the integer ones under False."""


def decode_images(sources: ImageSources, count: int, config: DataConfig) -> LoadedData:
    """Return upright images (count, H, W, C), where C is 1 if all are gray and otherwise 3."""
    with _tolerate_metadata():
        with _open_image(next(iter(sources()))) as image:
            first_size = _make_upright(image).size
        decoder = _Decoder(sources, count)
        if config.size is None and max(first_size) <= config.max_native_side:
            # Most data sets have one small size, and need no separate pass over their headers.
            data = decoder.decode_all(first_size, resize=False, use_threads=False)
            if data is not None:
                return data
        side = config.size or min(
            config.max_default_side, statistics.median_low(map(_read_shorter_side, sources()))
        )
        use_threads = first_size[0] * first_size[1] > MIN_PIXELS_FOR_THREADS
        data = decoder.decode_all((side, side), resize=True, use_threads=use_threads)
    assert data is not None
    note = f"Images are resized and center-cropped to {side}×{side}; --size sets another size."
    return data if config.size else data.add_notes(note)


def convert_image(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Return an 8-bit ``image`` as sRGB uint8 (H, W, 1 or 3) of ``size``, blended on white."""
    is_gray = Image.getmodebase(image.mode) == "L"
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if is_gray else "RGB"
    transform = None
    if not is_gray and profile and isinstance(profile, bytes):
        transform = _build_srgb_transform(profile, image.mode == "CMYK")
    if image.mode not in (mode, transform and "CMYK"):
        image = image.convert(mode)
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(transform.apply(image) if transform else image))


def match_channels(images: np.ndarray, channel_count: int) -> np.ndarray:
    """Repeat the channel of gray ``images`` (N, H, W, C), or take the luma of color ones."""
    if images.shape[3] == channel_count:
        return images
    if images.shape[3] == 1:
        return map_chunks(images, lambda chunk: chunk.repeat(channel_count, 3))

    def convert_to_gray(chunk: np.ndarray) -> np.ndarray:
        stacked = Image.fromarray(chunk.reshape(-1, *chunk.shape[2:]))
        return np.asarray(stacked.convert("L")).reshape(*chunk.shape[:3], 1)

    return map_chunks(images, convert_to_gray)


class _MissingRangesError(Exception):
    """An image has over 8 bits a channel, and the data set's range has not been measured."""


class _Decoder:
    """Decodes ``count`` images. Only data with over 8 bits a channel takes a second pass."""

    def __init__(self, sources: ImageSources, count: int) -> None:
        self.sources = sources
        self.count = count
        self.ranges: IntensityRanges = {}

    def decode_all(
        self, size: tuple[int, int], *, resize: bool, use_threads: bool
    ) -> LoadedData | None:
        """Return all images at ``size``, or None if one has another size and not ``resize``."""
        try:
            values = self._fill_array(size, resize, use_threads)
        except _MissingRangesError:
            self._measure_ranges()
            values = self._fill_array(size, resize, use_threads)
        notes = tuple(intensity_range.describe() for intensity_range in self.ranges.values())
        return None if values is None else LoadedData(values, is_image=True, notes=notes)

    def _measure_ranges(self) -> None:
        def iterate_intensities(is_float: bool) -> Iterator[np.ndarray]:
            for source in self.sources():
                with _open_image(source) as image:
                    if _is_high_depth(image) and (image.mode == "F") == is_float:
                        yield _read_intensities(source, image)[None]

        for is_float in (False, True):
            chunks = iterate_intensities(is_float)
            if (first := next(chunks, None)) is not None:
                all_chunks = itertools.chain([first], chunks)
                self.ranges[is_float] = choose_intensity_range(all_chunks, self.count)

    def _fill_array(
        self, size: tuple[int, int], resize: bool, use_threads: bool
    ) -> np.ndarray | None:
        def decode_image(source: ImageSource) -> np.ndarray | None:
            with _open_image(source) as image:
                if resize:
                    image.draft(None, (2 * size[0], 2 * size[1]))  # JPEG decodes at 1/8 scale.
                if _is_high_depth(image):
                    image = self._quantize_image(source, image)
                image = _make_upright(image)
                return convert_image(image, size) if resize or image.size == size else None

        values = allocate_array((self.count, size[1], size[0], 3), np.uint8)
        remaining = iter(self.sources())
        has_color = False
        decoded_count = 0
        with ThreadPoolExecutor() as pool:
            for _ in range(0, self.count, BATCH_SIZE):
                batch = itertools.islice(remaining, min(BATCH_SIZE, self.count - decoded_count))
                for pixels in (pool.map if use_threads else map)(decode_image, batch):
                    if pixels is None:
                        return None
                    values[decoded_count] = pixels
                    decoded_count += 1
                    has_color = has_color or bool((pixels != pixels[..., :1]).any())
                release_pages(values)
        if decoded_count != self.count:
            raise StraightflowError(
                f"The data set gave {decoded_count:,} of its {self.count:,} images."
            )
        return values if has_color else map_chunks(values, lambda chunk: chunk[..., :1])

    def _quantize_image(self, source: ImageSource, image: Image.Image) -> Image.Image:
        # Pillow's own conversion clips gray values at 255, and drops the low byte of color.
        if (intensity_range := self.ranges.get(image.mode == "F")) is None:
            raise _MissingRangesError
        result = Image.fromarray(intensity_range.quantize(_read_intensities(source, image)))
        if image.mode == "RGBA":
            result.putalpha(image.getchannel("A"))
        result.info = {key: value for key, value in image.info.items() if key != "transparency"}
        return result


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_high_depth(image: Image.Image) -> bool:
    """Return whether ``image``, which must not be loaded yet, has over 8 bits a channel."""
    if image.mode.startswith(("I", "F")):
        return True
    tiles = getattr(image, "tile", None)
    return bool(tiles and COLOR_16_BIT_RAW_MODE.fullmatch(_get_raw_mode(tiles[0])))


def _read_intensities(source: ImageSource, image: Image.Image) -> np.ndarray:
    """Return the values (H, W) or (H, W, 3) of a high-depth ``image``, without alpha."""
    values = np.asarray(image)
    if values.ndim == 2:
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or an infinity")
        return values

    def swap_byte_order(tile: Any) -> Any:
        raw_mode = _get_raw_mode(tile)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        is_tuple = isinstance(tile.args, tuple)
        return tile._replace(args=(swapped, *tile.args[1:]) if is_tuple else swapped)

    # Pillow keeps the high byte of 16-bit color. The opposite byte order gives the low byte.
    with _open_image(source) as reopened:
        reopened.tile = list(map(swap_byte_order, reopened.tile))  # type: ignore[attr-defined]
        return (256 * values.astype(np.uint16) + np.asarray(reopened))[..., :3]


def _make_upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. ``ImageOps.exif_transpose`` fails on unrelated invalid tags."""
    image.load()  # Loading a TIFF file applies its orientation, and removes the tag.
    try:
        transpose = TRANSPOSES.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except DECODE_ERRORS:
        return image
    return image if transpose is None else image.transpose(transpose)


@lru_cache(32)
def _build_srgb_transform(profile: bytes, is_cmyk: bool) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is corrupt or is for another mode, which viewers ignore."""
    try:
        return ImageCms.buildTransform(
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            "CMYK" if is_cmyk else "RGB",
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # A transform without a cache is thread-safe.
        )
    except ImageCms.PyCMSError:
        return None


def _read_shorter_side(source: ImageSource) -> int:
    with _open_image(source) as image:
        return min(image.size)


@contextmanager
def _tolerate_metadata() -> Iterator[None]:
    """Silence Pillow's warnings on invalid tags, and accept PNG text chunks of over 1 MiB."""
    default_limit = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
            yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = default_limit


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the image of ``source``, and convert decoding errors into one that names it."""
    content = source.content() if callable(source.content) else source.content
    try:
        if isinstance(content, Image.Image):
            yield content.copy()
            return
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
            if image.format in EXECUTABLE_FORMATS:
                raise ValueError(f"it is in the {image.format} format, which can run code")
            yield image
    except DECODE_ERRORS as error:
        is_unidentified = isinstance(error, UnidentifiedImageError)
        cause = "it is empty, or not in a format that Pillow decodes" if is_unidentified else error
        raise StraightflowError(
            f"Cannot read {source.name}: {cause}. Replace it or remove it."
        ) from None
