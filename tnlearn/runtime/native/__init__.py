"""The native CPU route: compiling generated source with Numba, keeping the machine code, and running it.

`vectors`, `maths`, `memory` and `build` import Numba, and run only in the process that compiles.
"""
