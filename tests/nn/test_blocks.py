import copy

import pytest
import torch

import fusedops
from fusedops import nn
from kernels_bench.plain import make_plain
from tests.harness import DEVICE, as_tuple, each_backend, each_layout, launched, needs_kernels, random
from tests.nn.blocks import CHANNELS, WITH_KERNELS, assert_all_close, build, each_block, step

FUSED_KERNELS = {
    "EFEM": {"hybrid_pool_backward", "add_maps", "batch_norm_backward"},
    "MSFFM": {"dynamic_conv_march_taps", "depthwise_backward", "batch_norm_backward"},
    "CMFFM": {"add_layer_norm_backward", "depthwise_backward", "batch_norm_backward"},
    "MAGE": {"mean_max_backward", "pixel_head_backward", "exchange_backward"},
    "BiTE": {"attention_backward_keys", "depthwise_backward"},
}


@each_backend
@each_layout
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_blocks_compute_the_papers_equations(backend, layout, name, narrow_strips):
    block, maps = build(name, (5, 7), layout=layout)
    for parameter in block.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = step(make_plain(copy.deepcopy(block).double()), [x.double() for x in maps])
    with fusedops.use_backend(backend), launched(check_addresses=False) as names:
        found = step(block, maps)
    assert_all_close(found, expected, 2e-5)
    assert found[0].is_contiguous(memory_format=layout)
    assert FUSED_KERNELS[type(block).__name__] <= set(names) if backend == "triton" else not names


@needs_kernels
@each_layout
def test_mage_finds_the_first_max_among_many_runs_of_pixels(layout):
    block = nn.MAGE(8).to(DEVICE)
    maps = [random(1, 8, 50, 45, layout=layout).round().clamp(max=3) - 9 * side for side in range(2)]
    expected = step(make_plain(copy.deepcopy(block).double()), [x.double() for x in maps])
    with fusedops.use_backend("triton"):
        assert_all_close(step(block, maps), expected, 2e-5)


@each_backend
def test_msffms_shortcut_adds_the_input_and_no_weights(backend):
    plain, maps = build("MSFFM", batch=1)
    block = nn.MSFFM(CHANNELS, plain.dilations, shortcut=True).to(DEVICE)
    block.load_state_dict(plain.state_dict())
    with fusedops.use_backend(backend):
        found = step(block, maps, lambda x: block(x).mul_(2))
    assert_all_close(found, step(plain, maps, lambda x: 2 * (x + plain(x))), 1e-4)


@each_block
def test_list_inputs_and_an_empty_batch(name):
    block, maps = build(name)
    block.eval()
    if len(maps) == 2:
        torch.testing.assert_close(block(maps), block(*maps))
    assert as_tuple(block(*(x[:0] for x in maps)))[0].shape == (0, *maps[0].shape[1:])


@pytest.mark.parametrize(("channels", "heads"), [(16, 1), (32, 1), (40, 2), (64, 2), (100, 4), (320, 10), (37, 37)])
def test_default_heads_are_the_fewest_at_most_32_wide(channels, heads):
    assert nn.BiTE(channels).attention.heads == heads


def test_mix_starts_at_a_half_and_can_be_frozen():
    learned, frozen = nn.EFEM(4), nn.EFEM(4, learn_mix=False)
    assert learned.mix() == frozen.mix() == 0.5
    assert "mix.bias" in dict(learned.named_parameters()) and "mix.bias" in dict(frozen.named_buffers())


def test_cssa_takes_low_scoring_channels_from_the_other_stream():
    block = nn.CSSA(2)
    for score in block.score:
        score.weight.data = torch.tensor([[[0.0, 1.0, 0.0]]])
    a, b = torch.tensor([2.0, -4.0]).view(1, 2, 1, 1), torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
    gate = torch.tensor(9 / 4).sigmoid() * torch.tensor(3.0).sigmoid()
    torch.testing.assert_close(block(a, b).flatten(), torch.tensor([1.5, 3.0]) * gate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BiTE(12, heads=5), "heads, for an attention width of 12, must be one of 1, 2, 3, 4, 6, 12, got 5"),
        (lambda: nn.BiTE(256, heads=1), "must be one of 2, 4"),
        (lambda: nn.CMFFM(16, attention="linear"), "attention must be one of 'tokens', 'context', got 'linear'"),
        (lambda: nn.CMFFM(2), r"reduction must be at most channels \(2\), got 4"),
        (lambda: nn.CFT(12, heads=8), "must be one of 1, 2, 3, 4, 6, 12, got 8"),
        (lambda: nn.ICAFusion(8, iterations=0), "iterations must be a positive integer"),
        (lambda: nn.MAGE(8, combine="max"), "combine must be one of"),
        (lambda: nn.EFEM(8, 8), "dense must be True or False, got 8"),
        (lambda: nn.MSFFM(8, (0,)), "dilations must be a positive integer"),
        (lambda: nn.EFEM(8)(torch.zeros(1, CHANNELS, 2, 2)), "x must have the block's 8 channels"),
        (lambda: nn.GAFF(8)([torch.zeros(1, 8, 2, 2)] * 3), "two maps, got 3 items"),
        (lambda: nn.CSSA(8)(torch.zeros(1, 8, 2, 2), torch.zeros(1, 8, 2, 3)), r"b must have shape \(1, 8, 2, 2\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
