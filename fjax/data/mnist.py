"""The MNIST handwritten digits, by Yann LeCun, Corinna Cortes and Christopher J. C. Burges (CC BY-SA 3.0)."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fjax.data.idx import DataError, read_idx

__all__ = ["Digits", "load"]

_SAMPLE = Path(__file__).with_name("mnist_sample")


class Digits(NamedTuple):
    """Read-only uint8 arrays: images of shape (count, 28, 28), from 0 for paper to 255 for ink, and their labels."""

    images: np.ndarray
    labels: np.ndarray


def _find(folder: Path, name: str) -> Path:
    # Some unpacking tools write "train-images.idx3-ubyte".
    paths = [folder / (stem + suffix) for stem in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    for path in paths:
        if os.path.isfile(path):
            return path
    raise DataError(f"{paths[0]} is missing.", "The folder needs all four MNIST files, with or without .gz.")


def _read(folder: Path, part: str) -> Digits:
    image_path, label_path = _find(folder, f"{part}-images-idx3-ubyte"), _find(folder, f"{part}-labels-idx1-ubyte")
    images, labels = read_idx(image_path), read_idx(label_path)
    for path, array, wanted, rank in ((image_path, images, "images", 3), (label_path, labels, "labels", 1)):
        if array.ndim != rank:
            found = {1: "labels", 3: "images"}.get(array.ndim, f"an array with {array.ndim} axes")
            raise DataError(f"{path} holds {found}, and should hold {wanted}.", "Check the files' names.")
    if images.shape[1:] != (28, 28):
        raise DataError(f"{image_path} holds images of {images.shape[1]}x{images.shape[2]} pixels, and not 28x28.")
    if len(images) != len(labels):
        raise DataError(f"{label_path} holds {len(labels):,} labels, and {image_path.name} {len(images):,} images.")
    if not len(images):
        raise DataError(f"{image_path} holds no images.")
    if labels.max() > 9:
        raise DataError(f"{label_path} holds the label {labels.max()}, and digits end at 9.")
    return Digits(images, labels)


def load(folder: str | os.PathLike[str] | None = None) -> tuple[Digits, Digits]:
    """The training and the test digits, from a folder of the four IDX files, gzipped or not.

    By default they are the sample that ships with fjax: MNIST's first 8,000 training and 2,000 test digits.
    A missing, damaged or wrong file raises `DataError`.
    """
    path = _SAMPLE if folder is None else Path(folder)
    if not os.path.isdir(path):
        raise DataError(f"{path} is not a folder.", "Name the one that holds the four MNIST files.")
    return _read(path, "train"), _read(path, "t10k")
