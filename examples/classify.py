"""Reads digits with the file that deploy.py writes. It needs fjax, but not the model's source."""

import argparse
import sys
from pathlib import Path

import numpy as np

from fjax import errors, export

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="lenet.fjax")
parser.add_argument("digits", type=Path, help="28 x 28 bytes for each digit, such as digit.raw")
options = parser.parse_args()

try:
    model = export.deserialize(options.model.read_bytes())
    pixels = np.fromfile(options.digits, np.uint8)
except errors.FjaxError as error:
    sys.exit(f"error: {error.problem} {error.advice}")
except OSError as error:
    sys.exit(f"error: {error}")
if not pixels.size or pixels.size % (28 * 28):
    sys.exit(f"error: {options.digits} does not hold 28 x 28 bytes for each digit.")
for logits in model.call(pixels.reshape(-1, 28, 28)):
    print(f"prediction: {logits.argmax()}")
