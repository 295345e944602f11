"""Captions and labels from the files beside images."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from straightflow.data.dataset import LABEL_KEYS
from straightflow.data.delimited import (
    TABLE_SUFFIXES,
    DelimitedFile,
    Row,
    find_modal_width,
    unescape_formula,
)
from straightflow.data.directories import filter_by_suffix, get_suffix
from straightflow.data.file_trees import FileTree
from straightflow.data.splits import is_held_out
from straightflow.errors import StraightflowError

CAPTION_KEYS = ("text", "caption", "prompt", "captions")
CLASS_KEYS = (*LABEL_KEYS, "class", "classname", "category")
FILE_KEYS = (
    *("filename", "imagefilename", "file", "filepath", "path", "image", "img"),
    *("imagepath", "imagename", "imageid", "id", "name"),
)
METADATA_SUFFIXES = (*TABLE_SUFFIXES, ".jsonl", ".parquet")
LABEL_LIST_NAMES = ("dataset.json", "labels.json", "labels.txt")

type Record = dict[str, Any]
"""A row of a metadata file, by normalized column name."""


@lru_cache(1024)
def normalize_key(key: str) -> str:
    """Return a column name in lowercase, without separators: ``File Name`` gives ``filename``."""
    return re.sub(r"[\W_]", "", key).lower()


def extract_caption(value: Any) -> str | None:
    """Return the caption in ``value``: text, a number, or the first caption in a list."""
    if isinstance(value, list):
        return next(filter(None, map(extract_caption, value)), None)
    return str(value).strip() if isinstance(value, str | int | float) else None


class Annotations:
    """The captions and labels of the ``images`` in ``tree``.

    A file named ``metadata`` must be valid. Any other table is used if it has the needed columns.
    """

    def __init__(self, tree: FileTree, images: Sequence[str]) -> None:
        self.tree = tree
        self.is_image = images

    @cached_property
    def has_label_list(self) -> bool:
        """Return whether a StyleGAN ``dataset.json`` shows that the directories are not classes."""
        names = [name for name in self._label_lists if name.lower().endswith("dataset.json")]
        return any('"labels"' in self.tree.read_text(name) for name in names)

    def read_captions(self) -> list[str | None]:
        """Return each image's caption, or None. A .txt file takes precedence over a table."""
        values = self._read_tables(CAPTION_KEYS) | self._read_json_sidecars(CAPTION_KEYS)
        values |= self._read_sidecars(".txt")
        return [extract_caption(values.get(image)) for image in self.is_image]

    def read_labels(self) -> list[Any] | None:
        """Return each image's label, or None if no file gives labels."""
        values = self._read_tables(CLASS_KEYS)
        for name in self._label_lists:
            values |= self._match_images(name, self._read_label_list(name))
        if self.tree.members:  # Beside loose images, JSON files are usually other annotations.
            values |= self._read_json_sidecars(LABEL_KEYS)
        values |= self._read_sidecars(".cls")
        labels = [values.get(image) for image in self.is_image]
        missing = [
            image
            for image, label in zip(self.is_image, labels, strict=True)
            if not isinstance(label, str | int | float) or label == ""
        ]
        if not values:
            return None
        if missing:
            raise StraightflowError(
                f"{len(missing):,} images have no single label in the files beside them, such as "
                f"{missing[0]!r}."
            )
        return labels

    @cached_property
    def _label_lists(self) -> list[str]:
        names = filter_by_suffix(self.tree.names, LABEL_LIST_NAMES)
        return [name for name in names if posixpath.basename(name).lower() in LABEL_LIST_NAMES]

    @cached_property
    def _image_index(self) -> dict[str, str | None]:
        """Map each image's path, base name and stem to it. Ambiguous keys map to None."""
        index: dict[str, str | None] = {}
        for image in self.is_image:
            base_name = _normalize_path(posixpath.basename(image))
            for key in (base_name, posixpath.splitext(base_name)[0]):
                index[key] = None if key in index else image
        return index | {f"/{_normalize_path(image)}": image for image in self.is_image}

    def _match_images(self, table: str, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        """Return the first value for each image, from the (file name, value) pairs of ``table``."""
        directory = posixpath.dirname(table)
        prefix = f"{directory}/" if directory else ""
        has_own_images = any(image.startswith(prefix) for image in self.is_image)
        if not has_own_images and any(map(is_held_out, directory.split("/"))):
            return {}
        exact: dict[str, Any] = {}
        approximate: dict[str, Any] = {}
        for file_name, value in pairs:
            path = _normalize_path(str(file_name).strip())
            if image := self._image_index.get("/" + _normalize_path(prefix + path)):
                exact.setdefault(image, value)
            elif image := self._image_index.get(posixpath.basename(path)):
                is_elsewhere = has_own_images and not image.startswith(prefix)
                if not is_elsewhere and not any(map(is_held_out, path.split("/")[:-1])):
                    approximate.setdefault(image, value)
        return approximate | exact

    def _read_sidecars(self, suffix: str) -> dict[str, Any]:
        """Return the text of the file with each image's stem and ``suffix``, where it exists."""
        names = filter_by_suffix(self.tree.names, [suffix])
        files = {name[: -len(suffix)]: name for name in names}
        texts = {}
        for image in self.is_image if files else ():
            if name := files.get(posixpath.splitext(image)[0]) or files.get(image):
                texts[image] = self.tree.read_text(name).strip()
        return texts

    def _read_json_sidecars(self, keys: Sequence[str]) -> dict[str, Any]:
        values = {}
        for image, text in self._read_sidecars(".json").items():
            try:
                value = _get_value(_normalize_record(json.loads(text)), keys)
            except (ValueError, RecursionError):  # It may belong to another tool.
                continue
            if value is not None:
                values[image] = value
        return values

    def _read_label_list(self, name: str) -> list[tuple[Any, Any]]:
        """Return the (file name, label) pairs in a JSON file, or in lines of ``name label``."""
        text = self.tree.read_text(name)
        if get_suffix(name) == ".txt":
            lines = (re.fullmatch(r"(.+?\.\w+)[\s,;]+(.+)", x.strip()) for x in text.splitlines())
            return [(match[1], match[2]) for match in lines if match]
        document = self._parse_json(text, name)
        if isinstance(document, dict):
            document = document.get("labels", document)
        if isinstance(document, dict):
            return list(document.items())
        items = document if isinstance(document, list) else []
        return [(item[0], item[1]) for item in items if isinstance(item, list) and len(item) == 2]

    def _read_tables(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return each image's value in the first of the columns ``keys`` that a table has."""
        values: dict[str, Any] = {}
        for name in sorted(filter_by_suffix(self.tree.names, METADATA_SUFFIXES)):
            stem = posixpath.splitext(posixpath.basename(name))[0].lower()
            if stem == "metadata":
                values |= self._read_table(name, keys, is_required=True)
            elif self._is_candidate_table(name):
                try:
                    values = self._read_table(name, keys, is_required=False) | values
                except StraightflowError:
                    if re.search("label|caption", stem):
                        raise
        return values

    def _is_candidate_table(self, name: str) -> bool:
        """Exclude held-out splits, Kaggle's dummy submissions and one image's own table."""
        stem = posixpath.splitext(posixpath.basename(name))[0]
        return not (is_held_out(stem) or "submission" in stem.lower() or stem in self._image_index)

    def _read_table(self, name: str, keys: Sequence[str], is_required: bool) -> dict[str, Any]:
        pairs = []
        for index, record in enumerate(self._iterate_records(name)):
            file_name = _get_value(record, FILE_KEYS)
            if index == 0 and not is_required and not record.keys() & set(keys):
                return {}
            if (value := _get_value(record, keys)) is None:
                continue
            if file_name is None:
                raise StraightflowError(
                    f"Record {index + 1} of {self.tree.root / name} has no file_name. Give each "
                    "record the path of its image under that key."
                )
            pairs.append((file_name, value))
        values = self._match_images(name, pairs) if pairs else {}
        prefix = name.removesuffix(posixpath.basename(name))
        if (
            is_required
            and pairs
            and not values
            and any(x.startswith(prefix) for x in self.is_image)
        ):
            raise StraightflowError(
                f"No file_name in {self.tree.root / name}, such as {pairs[0][0]!r}, matches an "
                "image. Give paths relative to that file."
            )
        return values

    def _iterate_records(self, name: str) -> Iterator[Record]:
        suffix = get_suffix(name)
        if suffix == ".parquet":
            from straightflow.data.shards import iterate_parquet_records

            open_binary = partial(self.tree.open_binary, name)
            yield from map(
                _normalize_record, iterate_parquet_records(open_binary, self.tree.root / name)
            )
        elif suffix == ".jsonl":
            for number, line in enumerate(self.tree.read_text(name).split("\n"), 1):
                if line.strip():
                    yield _normalize_record(self._parse_json(line, f"{name}, line {number},"))
        else:
            open_binary = partial(self.tree.open_binary, name)
            yield from _iterate_csv_records(DelimitedFile(str(self.tree.root / name), open_binary))

    def _parse_json(self, text: str, name: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StraightflowError(
                f"{self.tree.root / name} is not valid JSON: {error}. Correct it."
            ) from None


def _iterate_csv_records(file: DelimitedFile) -> Iterator[Record]:
    """Yield the rows below the header, which is the first row that names a column of files."""

    def find_header(delimiter: str) -> Row | None:
        for row in file.read_head(delimiter)[:20]:
            if sum(map(bool, row.cells)) > 1 and {*map(normalize_key, row.cells)} & {*FILE_KEYS}:
                return row
        return None

    # Captions hold commas and semicolons, so the header decides if the rows disagree with it.
    for delimiter in (file.detect_delimiter(), *",;\t"):
        if (header := find_header(delimiter)) is not None:
            break
    else:
        head = file.read_head(delimiter)
        if head and normalize_key(head[0].cells[0]) in FILE_KEYS and find_modal_width(head) == 1:
            return
        raise StraightflowError(
            f"{file.name} has no header with a file_name column. Add one, such as file_name,text."
        )
    keys = list(map(normalize_key, header.cells))
    width = max(index for index, cell in enumerate(header.cells) if cell) + 1
    for line, cells in file.iterate_rows(delimiter):
        if line <= header.line:
            continue
        if any(cells[width:]):
            raise StraightflowError(
                f"Line {line} of {file.name} has {len(cells)} cells, and the header has {width}. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        yield dict(zip(keys, map(unescape_formula, cells), strict=False))


def _normalize_path(path: str) -> str:
    # macOS stores file names decomposed, and Windows tools write backslashes.
    return posixpath.normpath(unicodedata.normalize("NFKC", path).replace("\\", "/"))


def _normalize_record(record: Any) -> Record:
    items = record.items() if isinstance(record, Mapping) else ()
    return {normalize_key(key): value for key, value in items}


def _get_value(record: Record, keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)
