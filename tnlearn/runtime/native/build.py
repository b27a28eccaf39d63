"""The process that compiles: sources on its input, machine code on its output.

Numba takes a second to start, keeps all that it compiles, and holds a lock while it works. In a process of its
own it leaves no memory behind, cannot deadlock a fork, and stops at once when it is killed.
"""

import ctypes
import gc
import os
import pickle
import sys

from llvmlite import binding as llvm
from numba.core.ccallback import CFunc

from tnlearn.runtime.loader import load
from tnlearn.runtime.native.library import target_machine


def machine_code(source: str) -> bytes:
    """An object file that exports each `entry` of `source`, and needs nothing but the C library."""
    entries = {name: value for name, value in vars(load(source)).items() if isinstance(value, CFunc)}
    module, *others = (llvm.parse_assembly(entry.inspect_llvm()) for entry in entries.values())
    for other in others:
        module.link_in(other)
    names = {entry.native_name: name for name, entry in entries.items()}
    for value in (*module.functions, *module.global_variables):
        if value.name in names:
            value.name = names[value.name]
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    for function in module.functions:  # loading code that needs a missing symbol would abort the process
        if function.is_declaration and not function.name.startswith("llvm."):
            getattr(ctypes.CDLL(None), function.name)
    return machine.emit_object(module)


if __name__ == "__main__":
    gc.disable()  # a fifth of the time
    pickle.dump([machine_code(source) for source in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # and so is freeing all that Numba made
