"""Prints how many variants of each kernel Triton would compile for one fusion level, over image sizes 320 to 960."""

from collections import defaultdict
from dataclasses import replace

from fusedops.cases import LAYOUTS, Setting
from kernels_bench.audit.offline import recording, specialisation
from kernels_bench.audit.workloads import backward
from kernels_bench.cases import build_block

STRIDE_32_SIZES = range(10, 31)

if __name__ == "__main__":
    for layout in LAYOUTS:
        variants, setting = defaultdict(set), Setting((16, 256, 1, 1), layout=layout)
        block, _ = build_block("cmee", setting)
        for size in STRIDE_32_SIZES:
            maps = [replace(setting, shape=(16, 256, size, size)).map() for _ in range(2)]
            with recording("sm_90") as launches:
                backward([block(*maps)], [*maps, *block.parameters()])
            for call in launches:
                variants[call.name].add(specialisation("sm_90", call))
        for name, found in variants.items():
            print(layout, name, len(found))
