"""Prints how many variants of each kernel Triton would compile for one fusion level, over image sizes 320 to 960."""

from collections import defaultdict

from kernels_bench import cases
from kernels_bench.audit.offline import specialisation
from kernels_bench.audit.traffic import count

STRIDE_32_SIZES = range(10, 31)


if __name__ == "__main__":
    for layout in cases.LAYOUTS:
        variants = defaultdict(set)
        for size in STRIDE_32_SIZES:
            block, maps = cases.build_block("cmee", cases.Setting((16, 256, size, size), layout=layout))
            for call in count(block, maps, block.parameters()).kernels:
                variants[call.name].add(specialisation("sm_90", call))
        for name, found in variants.items():
            print(layout, name, len(found))
