"""`python -m tnlearn EXPRESSION`: print an expression's terms and its generated source."""

import argparse
import sys

from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.emit import torch_source, triton_source
from tnlearn.compiler.printer import show_term
from tnlearn.errors import ExpressionError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tnlearn", description=__doc__)
    parser.add_argument("expression", help="for example 'x + sin(x)'")
    parser.add_argument("--torch", action="store_true", help="print the torch module, not the Triton one")
    # A space keeps an expression such as -x from being read as an option.
    args = parser.parse_args([a if a == "-h" or a.startswith("--") else f"{a} " for a in sys.argv[1:]])
    try:
        terms = read_terms(args.expression)
    except ExpressionError as error:
        sys.exit(f"ExpressionError: {error}")
    print(f"# terms: {', '.join(map(show_term, terms))}")
    print((torch_source if args.torch else triton_source)(terms), end="")


if __name__ == "__main__":
    main()
