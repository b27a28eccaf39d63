"""`python -m tnlearn EXPRESSION`: print an expression's terms and its generated source."""

import argparse
import sys

import tnlearn


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tnlearn", description=__doc__)
    parser.add_argument("expression", help="for example 'x + sin(x)'")
    parser.add_argument("--torch", action="store_true", help="print the torch module, not the Triton one")
    # A space keeps an expression such as -x from being read as an option.
    args = parser.parse_args([a if a == "-h" or a.startswith("--") else f"{a} " for a in sys.argv[1:]])
    try:
        neuron = tnlearn.compile(args.expression)
    except tnlearn.ExpressionError as error:
        sys.exit(f"ExpressionError: {error}")
    print(f"# terms: {', '.join(neuron.terms)}")
    print(neuron.torch_source if args.torch else neuron.source, end="")


if __name__ == "__main__":
    main()
