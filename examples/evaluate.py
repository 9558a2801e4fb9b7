"""Measures how many test digits a checkpoint from `lenet.py --checkpoint DIR` reads correctly."""

import argparse

import lenet


def main(options):
    params = lenet.restore_params(options.checkpoint)
    _, test = lenet.load_digits(options)
    print(f"test accuracy: {lenet.accuracy(params, test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", required=True, metavar="DIR", help="lenet.py's folder, or one file in it")
    lenet.add_data_options(parser)
    lenet.run(parser, main)
