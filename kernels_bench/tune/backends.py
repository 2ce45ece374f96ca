"""Finds the size classes where the PyTorch form beats the tuned kernels, for `auto` to obey."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusedops.cases import OP_NAMES
from fusedops.runtime import configs
from kernels_bench.timing import contest
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.results import Log
from kernels_bench.timing.trials import Case
from kernels_bench.tune import table
from kernels_bench.tune.precompile import precompile
from kernels_bench.tune.workloads import KERNELS

# The kernels also keep less memory, so PyTorch has to be this much faster.
CLEARLY_FASTER = 1.1


def compare(cases: Sequence[Case], meter: Meter, log: Log, architecture: str) -> None:
    """Forward + backward is timed as called from Python, where `auto` chooses. A class needs all its cases to agree."""
    cases = list({(case.name, case.setting): case for case in cases if case.name in OP_NAMES}.values())
    classes = defaultdict(list)
    for case in cases:
        classes[configs.size_class(case.name, replace(case.setting, device="meta").map())].append(case)

    for name in dict.fromkeys(case.name for case in cases):
        log.mind_the_time()
        pending = [case for case in cases if case.name == name and not log.find(case.labels)]
        precompile(functools.partial(_run_kernels, case) for case in pending)
        for size_class, members in classes.items():
            if members[0].name == name and (ahead := _torch_is_ahead(members, meter, log)) is not None:
                table.update(architecture, torch_ahead={size_class: ahead})
                if ahead and size_class not in log.document.setdefault("torch_ahead", []):
                    log.document["torch_ahead"].append(size_class)
                    log.save()


def _run_kernels(case: Case) -> None:
    with KERNELS.scope():
        case.build(KERNELS, case.setting.dtype).steps["forward_backward"]()


def _torch_is_ahead(cases: Sequence[Case], meter: Meter, log: Log) -> bool | None:
    """None if either side could not be timed."""
    verdicts = []
    for case in cases:
        contest.run_case(case, meter, log, graphs=False)
        kernels, pytorch = (contest.seconds(log.find(case.labels | {"variant": name})) for name in ("triton", "torch"))
        if kernels is None or pytorch is None:
            return None
        verdicts.append(pytorch * CLEARLY_FASTER < kernels)
    return all(verdicts)
