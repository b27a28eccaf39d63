"""`python -m tnlearn EXPRESSION`: print an expression's terms and its generated source."""

import argparse
import sys

import tnlearn
from tnlearn.compiler.backends.triton import KINDS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tnlearn", description=__doc__)
    parser.add_argument("expression", help="for example 'x + sin(x)'")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--torch", action="store_true", help="print the torch module, not the Triton one")
    which.add_argument(
        "--only",
        type=str.strip,
        choices=KINDS,
        help="print the kernels of one kind of layer; linear runs by itself",
    )
    # A space keeps an expression such as -x from being read as an option.
    args = parser.parse_args([a if a == "-h" or a.startswith("--") else f"{a} " for a in sys.argv[1:]])
    try:
        neuron = tnlearn.compile(args.expression)
    except tnlearn.ExpressionError as error:
        sys.exit(f"ExpressionError: {error}")
    print(f"# terms: {', '.join(neuron.terms)}")
    if args.only:
        print(neuron.source_of(args.only), end="")
    else:
        print(neuron.torch_source if args.torch else neuron.source, end="")


if __name__ == "__main__":
    main()
