"""Time the ops, forward and forward + backward, beside PyTorch's ways of computing them."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedops.cases import ATTENTION, OPS, Op, Setting
from kernels_bench import cases, plain
from kernels_bench.timing import session
from kernels_bench.timing.trials import Case, Trial, gradient_trial, widened
from kernels_bench.timing.variants import Variant

DYNAMIC_CONV = "dynamic_dilated_conv"

Shapes = Sequence[tuple[int, int, int]]
ALL_MAPS = (*cases.CMEE_PAPER_MAPS, *cases.CMEE_N_MAPS, *cases.TRIMODAL_B1_MAPS)
ALL_ATTENTION = (*cases.CMEE_PAPER_ATTENTION, *cases.CMEE_N_ATTENTION, *cases.TRIMODAL_B1_ATTENTION)

# On a GPU, a map that is bound by memory and one that is bound by launches.
DEFAULT_MAPS: dict[str, Shapes] = {"cuda": cases.CMEE_PAPER_MAPS[::2], "cpu": cases.CMEE_N_MAPS[:1]}
DEFAULT_ATTENTION: dict[str, Shapes] = {
    "cuda": (*cases.NARROW_ATTENTION, cases.TRIMODAL_B1_ATTENTION[0]),
    "cpu": (cases.CMEE_PAPER_ATTENTION[1], cases.TRIMODAL_B1_ATTENTION[2]),
}
# For maps and for attention: the variants that neither compile for long nor store scores.
QUICK = (("triton", "torch", "plain"), ("triton", "torch", "sdpa-flash", "sdpa-efficient", "sdpa-cudnn"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_map_options(parser, cases.PLAIN)
    headline = "each op's first size and attention's widths, beside only the baselines that are quick to run"
    parser.add_argument("--headline", action="store_true", help=headline)


def run(arguments: argparse.Namespace) -> int:
    return session.run_contest("ops", arguments, lambda _: chosen_cases(arguments))


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    """Every op's first size comes first, so that a run cut short has the figures that matter most."""
    ranked = []
    for name in arguments.only:
        every, default = (ALL_ATTENTION, DEFAULT_ATTENTION) if name == ATTENTION else (ALL_MAPS, DEFAULT_MAPS)
        shapes = [arguments.shape] if arguments.shape else every if arguments.full else default[arguments.device]
        variants = arguments.variants or _default_variants(name, arguments.device)
        if arguments.headline:
            shapes = shapes if name == ATTENTION else shapes[:1]
            variants = arguments.variants or [one for one in variants if one in QUICK[name == ATTENTION]]
        for rank, shape in enumerate(shapes):
            for layout in ["contiguous"] if name == ATTENTION else session.layouts_of(arguments):
                size = (session.batch_of(arguments), *shape)
                setting = Setting(size, session.dtype_of(arguments), layout, arguments.device)
                case = op_case(name, OPS[name], setting, variants, arguments.compiler)
                ranked.append((0 if name == ATTENTION else rank, case))
    return [case for _, case in sorted(ranked, key=lambda pair: pair[0])]


def _default_variants(name: str, device: str) -> list[str]:
    variants = ["triton", "torch", "plain", "plain-compiled"]
    if name == ATTENTION:
        return [*variants, "sdpa-flash", *(["sdpa-efficient", "sdpa-cudnn"] if device == "cuda" else []), "sdpa-math"]
    return [*variants, "plain-loop"] if name == DYNAMIC_CONV else variants


def op_case(name: str, op: Op, setting: Setting, variants: Sequence[str] = (), compiler: str = "inductor") -> Case:
    def build(variant: Variant, dtype: torch.dtype) -> Trial:
        torch.manual_seed(0)
        inputs = widened(op.inputs(setting), dtype)
        function = _function(name, op, variant)
        if variant.compiled:
            function = torch.compile(function, backend=compiler, dynamic=False)
        return gradient_trial(function, inputs, setting)

    work: tuple[str, int] | None = ("bytes", op.floor * setting.map_bytes) if op.floor else None
    if name == ATTENTION:
        batch, tokens, heads, _ = setting.shape
        work = ("scores", 2 * batch * heads * tokens**2)
    elif "dense" in name:  # Matrix work, which the copy's rate doesn't bound.
        work = None
    return Case(name, setting, variants, build, work=work)


def _function(name: str, op: Op, variant: Variant) -> Callable[..., Any]:
    """An op without a plain form is held to our PyTorch form, which the variant's backend selects."""
    if variant.attend is None or name not in cases.PLAIN:
        return op.call
    if name == ATTENTION:
        return functools.partial(cases.PLAIN[name], attend=variant.attend)
    return plain.dynamic_dilated_conv_loop if name == DYNAMIC_CONV and variant.loop else cases.PLAIN[name]
