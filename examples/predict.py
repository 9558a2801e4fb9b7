"""Reads the digit in each picture, with a checkpoint from `lenet.py --checkpoint DIR`. It needs fjax[images]."""

import argparse
import sys

import lenet

from fjax.data import DataError, mnist


def main(options):
    params, status = lenet.restore_params(options.checkpoint), 0
    sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may be in any encoding.
    for path in options.images:
        try:
            image = mnist.read_picture(path)
        except DataError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
        else:
            print(f"{path}: prediction: {lenet.predict(params, image[None]).argmax()}", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", required=True, metavar="DIR", help="lenet.py's folder, or one file in it")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a drawing, scan or photo of one digit")
    lenet.run(parser, main)
