"""Prints how many variants of each kernel Triton would compile for one fusion level, over image sizes 320 to 960."""

import functools
from collections import defaultdict

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from kernels_bench import cases
from kernels_bench.audit.traffic import count

STRIDE_32_SIZES = range(10, 31)


@functools.cache
def binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


def specialisation(call):
    _, key, options = binder(call.kernel)(*call.args, **call.options)
    return str((key, options))


if __name__ == "__main__":
    for layout in cases.LAYOUTS:
        variants = defaultdict(set)
        for size in STRIDE_32_SIZES:
            block, maps = cases.build_block("cmee", cases.Setting((16, 256, size, size), layout=layout))
            for call in count(block, maps, block.parameters()).kernels:
                variants[call.name].add(specialisation(call))
        for name, found in variants.items():
            print(layout, name, len(found))
