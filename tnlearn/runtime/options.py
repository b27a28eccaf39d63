"""The options that Triton compiles a kernel with, on a real GPU and offline."""

from typing import Any

from tnlearn.runtime.private_triton import avoid_mma_v5


def configure(function: Any, capability: int, warps: int, stages: int) -> dict[str, Any]:
    """Prepare the kernel `function` for a GPU of that capability, and return the options for its launch."""
    if capability > 90:
        avoid_mma_v5(function)
    # Left alone, ptxas may spill to fit one more program on a processor. The tiles for sm_90 avoid that.
    registers = None if capability == 90 else min(255, 2048 // warps)
    # The tiles were chosen with a*b + c as one instruction, which Triton's default will not always allow.
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
