"""The loops that bfloat16 heads up to 32 wide take when their scores are small."""

import re

import numpy as np
import pytest
import torch

import fusedops
from tests.harness import DEVICE, launched, needs_gpu, needs_kernels, random, stride_zero_like, strided_like
from tests.ops.test_attention import run, streams

pytestmark = needs_kernels
KERNELS = {"attention_survey", "attention_bounded_queries", "attention_bounded_keys"}


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Short sequences are surveyed too. Gives, for each survey so far, which (sample, head, direction) is bounded."""
    from fusedops.attention import backward, forward, survey

    monkeypatch.setattr(survey, "FEWEST_KEYS", 1)
    found = []

    def recorded(*args):
        taken = survey.take_survey(*args)
        if taken is not None:
            query, key, variance = taken.peaks.amax(4).unbind(3)
            is_small = query * key <= survey.LARGEST_SCORE.value**2
            found.append((is_small & (variance >= survey.LEAST_DEVIATION.value**2)).tolist())
        return taken

    for module in (forward, backward):
        monkeypatch.setattr(module, "take_survey", recorded)
    return found


def halves(*shape):
    return streams(*shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("width", [3, 8, 12, 16, 32])
def test_unequal_token_counts_over_several_tiles(width, verdicts):
    run(halves(133, 70, 1, width), kernels=KERNELS)
    assert verdicts == [[[[True, True]]]] * 2


@pytest.mark.parametrize("width", [8, 16])
def test_each_head_and_direction_takes_its_own_loop(width, verdicts):
    tensors = halves(20, 9, 2, width)
    tensors[0][:, :, 1] *= 12
    tensors += [random(1, 20, 2, width, dtype=torch.bfloat16), random(2, width, dtype=torch.bfloat16)]
    options = lambda residual, gate: {"residuals": (residual, None), "gates": (gate, gate)}  # noqa: E731
    run(tensors, options=options, kernels=KERNELS)
    assert verdicts[0] == [[[True, True], [False, True]]]


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_at_the_limit(width, sign, verdicts):
    """All near +-40 in base 2, over a last block that is mostly padding."""
    q, k, v = halves(70, 70, 1, width)[:3]
    level = (38 / 1.4427 / width**0.5) ** 0.5
    tensors = [level + q / 16, sign * level + k / 6, v] * 2
    run(tensors, kernels=KERNELS)
    assert verdicts[0] == [[[True, True]]]


def test_large_terms_that_cancel_in_the_score(verdicts):
    """Rounding scale * q to bfloat16 would show here, in whichever columns they lie."""
    q, k, v = halves(40, 70, 4, 8)[:3]
    q, k = q / 1.5, k / 1.5
    for head in range(4):
        pair = slice(2 * head, 2 * head + 2)
        q[:, :, head, pair] = torch.tensor([4.0, 4.125])
        k[:, :, head, pair] = torch.randint(-2, 3, (1, 40, 1)).to(k) * torch.tensor([4.125, -4.0]).to(k) / 1.5
    run([q, k, v] * 2, kernels=KERNELS)
    assert np.all(verdicts)


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(("length", "offset", "bounded"), [(0.03, 0, False), (0.03, 12, False), (0.3, 0, True)])
def test_nearly_uniform_weights_whose_differences_are_the_whole_result(width, length, offset, bounded, verdicts):
    q, k = (random(1, tokens, 1, width) for tokens in (64, 1024))
    k -= k.mean(1, keepdim=True)
    run([x.bfloat16() for x in (length * q, q, q, q, k + offset, k)], kernels=KERNELS)
    assert verdicts[0][0][0][0] == bounded


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_any_scale(scale):
    run(halves(20, 9, 1, 8), options=lambda: {"scale": scale}, kernels=KERNELS)


@pytest.mark.parametrize(("width", "make_grad"), [(8, strided_like), (16, stride_zero_like)])
def test_awkward_strides(width, make_grad):
    run([strided_like(x) for x in halves(9, 7, 2, width)], kernels=KERNELS, make_grad=make_grad)


def test_only_the_needed_gradients(verdicts):
    tensors = halves(20, 9, 1, 8)
    gradients = []
    for wanted in (range(6), [0], [5]):
        leaves = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(tensors)]
        with fusedops.use_backend("triton"), launched():
            outputs = fusedops.bidirectional_cross_attention(leaves[:3], leaves[3:])
            sum(out.sum() for out in outputs).backward()
        gradients.append([x.grad for x in leaves])
    assert torch.equal(gradients[0][0], gradients[1][0]) and torch.equal(gradients[0][5], gradients[2][5])


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_key_that_is_not_finite_shows_in_the_result(poison, verdicts):
    tensors = [x.abs() for x in halves(9, 9, 1, 8)]
    tensors[4][0, 3, 0, 2] = poison
    with fusedops.use_backend("triton"):
        out_a, out_b = fusedops.bidirectional_cross_attention(tensors[:3], tensors[3:])
    assert out_a.isnan().all() and out_b.isfinite().all() and verdicts == [[[[False, True]]]]


def test_the_assembly_gives_three_times_the_exponential():
    """The interpreter can't run it, so this does, from the PTX manual's definitions."""
    from fusedops.attention import bounded, survey

    x = torch.linspace(-48, 48, 100_002, dtype=torch.float64).view(2, -1)
    registers = dict(zip(("$1", "$2"), (x + bounded.OFFSET.value).float().numpy().view(np.uint32)))

    def pairs(bits):
        return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)

    operations = {
        "prmt.b32": lambda a, b, picks: sum(
            ((a, b)[picks >> 4 * i + 2 & 1] >> 8 * (picks >> 4 * i & 3) & 0xFF) << 8 * i for i in range(4)
        ),
        "and.b32": np.bitwise_and,
        "lop3.b32": lambda a, b, c, table: sum(
            int(table >> (2 * (b >> i & 1) + (c >> i & 1)) & 1) * (~a & 1 << i)
            + int(table >> (4 + 2 * (b >> i & 1) + (c >> i & 1)) & 1) * (a & 1 << i)
            for i in range(32)
        ),
        "fma.rn.bf16x2": lambda a, b, c: (pairs(a).double() * pairs(b) + pairs(c)).bfloat16(),
    }
    for name, operands in re.findall(r"([a-z][\w.]+) ([^;]+);", bounded.WEIGHTS_PTX.value.split(";", 1)[1]):
        target, *sources = operands.split(", ")
        registers[target] = operations[name](*(registers[s] if s in registers else int(s, 16) for s in sources))
    error = registers["$0"].view(-1, 2).T / 2 ** (x + bounded.LOG2_GAIN.value) - 1
    assert error.abs().max() < 0.01 and error.square().mean().sqrt() < 0.0031
    assert survey.QUERY_FACTOR.value * survey.KEY_FACTOR.value == bounded.OFFSET.value


@needs_gpu
@pytest.mark.parametrize("shape", [(6400, 2, 8), (1600, 8, 16), (1100, 8, 32)])
def test_results_repeat_bitwise(shape):
    tokens, heads, width = shape
    tensors = [x.to(DEVICE) for x in halves(tokens, tokens, heads, width)]
    first, second = (run(tensors, kernels=KERNELS, make_grad=torch.ones_like) for _ in range(2))
    assert all(map(torch.equal, first, second))
