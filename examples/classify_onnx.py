"""Reads digits with the ONNX model that deploy.py writes. It needs ONNX Runtime, but not fjax."""

import argparse
import sys
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="lenet.onnx")
parser.add_argument("digits", type=Path, help="28 x 28 bytes for each digit, such as digit.raw")
options = parser.parse_args()

try:
    import onnxruntime

    session = onnxruntime.InferenceSession(options.model.read_bytes(), providers=["CPUExecutionProvider"])
    pixels = np.fromfile(options.digits, np.uint8)
except ModuleNotFoundError:
    sys.exit("error: this needs ONNX Runtime. Install it with `pip install onnxruntime`.")
except Exception as error:  # ONNX Runtime's errors have no other base.
    sys.exit(f"error: {error}")
if not pixels.size or pixels.size % (28 * 28):
    sys.exit(f"error: {options.digits} does not hold 28 x 28 bytes for each digit.")
for logits in session.run(None, {"images": pixels.reshape(-1, 28, 28)})[0]:
    print(f"prediction: {logits.argmax()}")
