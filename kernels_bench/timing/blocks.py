"""Time the blocks and whole fusions beside the papers' plain equations."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from fusedops.cases import Setting
from kernels_bench import cases
from kernels_bench.cases import BLOCKS, build_block
from kernels_bench.timing import session
from kernels_bench.timing.errors import require_detectors
from kernels_bench.timing.trials import Case, Trial, gradient_trial, widened
from kernels_bench.timing.variants import Variant

TRIMODAL_BLOCKS = ("CMFFM (context)", "MAGE", "BiTE", "mage-bite")
WITH_TOKEN_ATTENTION = ("CMFFM", "BiTE", *cases.FUSIONS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_map_options(parser, BLOCKS)


def run(arguments: argparse.Namespace) -> int:
    if fusions := [name for name in arguments.only if name in cases.FUSIONS]:
        require_detectors(f"the fusion {fusions[0]}")
    return session.run_contest("blocks", arguments, lambda _: chosen_cases(arguments))


def chosen_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    # Channels-last first: it is the detectors' own layout.
    for layout in reversed(session.layouts_of(arguments)):
        for name in arguments.only:
            variants = arguments.variants or _default_variants(name, arguments.device)
            for shape in _shapes(name, arguments):
                size = (session.batch_of(arguments), *shape)
                setting = Setting(size, session.dtype_of(arguments), layout, arguments.device)
                yield block_case(name, setting, variants, arguments.compiler)


def _shapes(name: str, arguments: argparse.Namespace) -> Sequence[Sequence[int]]:
    if arguments.shape:
        return [arguments.shape]
    if name in TRIMODAL_BLOCKS:
        every = on_gpu = on_cpu = list(cases.TRIMODAL_B1_MAPS)
    else:
        on_gpu, on_cpu = list(cases.CMEE_PAPER_MAPS), list(cases.CMEE_N_MAPS)
        every = on_gpu + on_cpu
    return every if arguments.full else [on_gpu[0] if arguments.device == "cuda" else on_cpu[1]]


def _default_variants(name: str, device: str) -> list[str]:
    attends = name in WITH_TOKEN_ATTENTION
    variants = ["triton", "torch", "plain", *(["sdpa"] if attends else [])]
    return [*variants, "sdpa-compiled" if attends else "plain-compiled"] if device == "cuda" else variants


def block_case(name: str, setting: Setting, variants: Sequence[str], compiler: str) -> Case:
    def build(variant: Variant, dtype: torch.dtype) -> Trial:
        torch.manual_seed(0)
        block, inputs = build_block(name, setting)
        variant.switch(block.to(dtype))
        if variant.compiled:
            block.compile(backend=compiler, dynamic=False)
        return gradient_trial(block, widened(inputs, dtype), setting, list(block.parameters()))

    return Case(name, setting, variants, build, has_layers=True)
