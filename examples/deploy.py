"""Freezes a checkpoint from `lenet.py --checkpoint DIR`, for any batch size, as a file, a C library and ONNX.

It needs fjax[onnx] and a linker. `classify.py`, `classify.c` and `classify_onnx.py` each use one of the three.
"""

import argparse
from pathlib import Path

import lenet

import fjax
import fjax.numpy as fnp
from fjax import export


def main(options):
    params, folder = lenet.restore_params(options.checkpoint), Path(options.output)

    @fjax.jit
    def logits(images):
        return lenet.predict(params, images)  # What it closes over is frozen in.

    exported = export.export(logits)(fjax.ShapeDtypeStruct(export.symbolic_shape("batch, 28, 28"), fnp.uint8))
    folder.mkdir(parents=True, exist_ok=True)
    _, test = lenet.load_digits(options)
    (folder / "digit.raw").write_bytes(test.images[0].tobytes())
    print(f"{folder / 'digit.raw'}: a {test.labels[0]}, as 28 x 28 bytes")

    (folder / "lenet.fjax").write_bytes(exported.serialize())
    print(f"{folder / 'lenet.fjax'}: for classify.py")
    exported.save_library(folder, name="lenet")
    print(f"{folder / 'liblenet.so'} and lenet.h: for classify.c")
    exported.save_onnx(folder / "lenet.onnx")
    print(f"{folder / 'lenet.onnx'}: for classify_onnx.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", required=True, metavar="DIR", help="lenet.py's folder, or one file in it")
    parser.add_argument("--output", default="runs/deploy", metavar="DIR", help="where to write (default: runs/deploy)")
    lenet.add_data_options(parser)
    lenet.run(parser, main)
