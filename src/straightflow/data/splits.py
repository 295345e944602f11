"""Selection of the training split, by the naming rules of the ``datasets`` library.

The rules are restated here, because importing that library takes a second, and because it also
takes classes such as ``bullet_train`` for splits. A test compares the two.
"""

import posixpath
import re
from collections.abc import Sequence

from straightflow.data.directories import IMAGE_SUFFIXES, get_suffix
from straightflow.errors import StraightflowError

TRAINING_KEYWORDS = ("train", "training")
HELD_OUT_KEYWORDS = ("validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation")
SPLIT_NAME = re.compile(
    rf"(?<![^-._ 0-9])(?i:{'|'.join(TRAINING_KEYWORDS + HELD_OUT_KEYWORDS)})"
    r"(?=[-._ 0-9]|[AB]?$)"  # Image translation data sets use trainA and trainB.
)
SPLIT_NUMBERING = re.compile(r"([-._ 0-9]|of|set|data|images)*", re.IGNORECASE)


def select_training_split(names: Sequence[str], source: object) -> list[str]:
    """Return the relative POSIX paths among ``names`` that are not held out, in their order.

    If all are in one held-out split, that split is what the user asked for, and is returned.

    >>> select_training_split(["train2017/a.jpg", "val2017/b.jpg"], "coco")
    ['train2017/a.jpg']
    """
    held_out: dict[str, str] = {}
    selected = set(_select_below(list(names), 0, held_out))
    if selected:
        return [name for name in names if name in selected]
    if len(held_out) > 1:
        raise StraightflowError(
            f"{source} has no training split, only the held-out splits "
            f"{sorted(held_out.values())}. Give the path of the one to read."
        )
    return list(names)


def is_held_out(name: str) -> bool:
    """Return whether the path component ``name`` names a validation or test split."""
    match = SPLIT_NAME.search(name)
    return bool(match and match[0].lower() in HELD_OUT_KEYWORDS)


def _select_below(names: list[str], offset: int, held_out: dict[str, str]) -> list[str]:
    """Select among ``names``, which share a directory that ends at index ``offset``."""
    entries: dict[str, list[str]] = {}
    images = []
    directories = set()
    for name in names:
        entry, separator, _ = name[offset:].partition("/")
        if separator:
            directories.add(entry)
            entries.setdefault(entry, []).append(name)
        elif get_suffix(entry) in IMAGE_SUFFIXES:
            images.append(name)
        else:
            entries.setdefault(posixpath.splitext(entry)[0], []).append(name)
    matches = {entry: match for entry in entries if (match := SPLIT_NAME.search(entry))}
    remainders = {entry: entry[: m.start()] + entry[m.end() :] for entry, m in matches.items()}
    explicit = {entry for entry in matches if SPLIT_NUMBERING.fullmatch(remainders[entry])}
    excluded = {entry for entry in matches if is_held_out(entry)}
    training = matches.keys() - excluded
    is_paired = {remainders[e] for e in training} & {remainders[e] for e in excluded}
    if training and excluded and (explicit or is_paired or len(matches) == len(entries)):
        # The outermost split decides, because a class below it may be named "train" or "test".
        return [name for entry in training for name in entries[entry]]
    selected = _select_images(images, offset)
    for entry, members in entries.items():
        if entry in excluded & explicit and f"in{entry}" not in entries:  # As valid and invalid.
            held_out[matches[entry][0].lower()] = entry
        elif entry in directories:
            selected += _select_below(members, offset + len(entry) + 1, held_out)
        else:
            selected += members
    return selected


def _select_images(names: list[str], offset: int) -> list[str]:
    """Apply splits to image file names only if all have one, as a photo may be named train.jpg."""
    if not all(SPLIT_NAME.search(name[offset:]) for name in names):
        return names
    return [name for name in names if not is_held_out(name[offset:])] or names
