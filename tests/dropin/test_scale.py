"""Sizes past 16- and 32-bit limits, many sizes, and other GPUs."""

import contextlib
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import fusedops
from fusedops.runtime import hardware, launch
from tests.harness import ON_GPU, as_tuple, check, each_layout, needs_gpu, needs_kernels, random
from tests.ops import exact
from tests.ops.calls import OPS, each_op, inputs_of

pytestmark = needs_kernels


@pytest.fixture
def wide_programs(monkeypatch):
    """The interpreter's cost is by the program, so give it few large ones."""
    from fusedops.runtime import configs

    if not ON_GPU:
        defaults = {
            key: config | {"warps": 2048} if "unroll" in config else config
            for key, config in configs.defaults().items()
        }
        monkeypatch.setattr(configs, "defaults", lambda: defaults)


def test_more_than_65535_planes(wide_programs):
    planes = 66_000
    mix, weight = random(planes), random(planes, 1, 3, 3)
    ours, reference = (lambda x, m=m: m.hybrid_pool_diff_conv(x, x, mix.to(x), weight.to(x)) for m in (fusedops, exact))
    check(ours, reference, [random(1, planes, 1, 2)])


@pytest.mark.skipif(ON_GPU, reason="a GPU would really allocate the gaps")
@each_op
def test_offsets_past_2_to_the_31(name):
    """Two small samples that lie 2**31 elements apart. The pages between them are never touched."""
    tensors = [x.half() for x in inputs_of(name)]
    far = torch.empty_strided(tensors[0].shape, (2**31 - 16, *tensors[0].stride()[1:]), dtype=torch.float16)
    with fusedops.use_backend("triton"):
        torch.testing.assert_close(OPS[name](far.copy_(tensors[0]), *tensors[1:]), OPS[name](*tensors), atol=0, rtol=0)


def test_one_huge_sample_is_refused():
    x = torch.empty(1, 2, 2**15, 2**15, device="meta")
    with fusedops.use_backend("triton"), pytest.raises(RuntimeError, match=r"at most 2\*\*30 elements in one sample"):
        fusedops.dynamic_dilated_conv(x)


@needs_gpu
@each_layout
@pytest.mark.parametrize("name", ["hybrid_pool", "pooled_conv", "exchange", "batch_norm"])
def test_more_than_2_to_the_31_elements(name, layout):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    small = [x.half() for x in inputs_of(name, 1, 64, 64, layout)]
    large = [
        x.expand(2**17 + 1, *x.shape[1:]).clone(memory_format=torch.preserve_format) if len(x) == 1 else x
        for x in small
    ]
    for ours, one in zip(as_tuple(OPS[name](*large)), as_tuple(OPS[name](*small))):
        torch.testing.assert_close(ours[-1:], one)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_a_tensor_on_another_gpu(name):
    tensors = inputs_of(name)
    torch.testing.assert_close(OPS[name](*(x.to("cuda:1") for x in tensors)), OPS[name](*tensors), check_device=False)


def test_a_launch_enters_the_tensors_device(monkeypatch):
    events = []

    @contextlib.contextmanager
    def guard(device):
        events.append(device)
        yield
        events.append("left")

    monkeypatch.setattr(hardware, "is_interpreting", lambda: False)
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(device=guard))
    launch.launch({(70_000,): lambda: events.append("launched")}, 70_000, torch.device("cuda:1"))
    assert events == [torch.device("cuda:1"), "launched", "left"]


def test_multi_scale_training_compiles_a_bounded_number_of_kernels():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.dropin.kernel_variants"]
    lines = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    variants = {key: Counter() for key in ("channels_last", "contiguous")}
    for layout, kernel, count in map(str.split, lines):
        variants[layout][kernel] = int(count)
    # One fusion at one level, over 21 sizes. A kernel with two uses, such as the dynamic conv's, counts twice.
    assert len(variants["channels_last"]) >= 15
    assert max(variants["channels_last"].values()) <= 8 and max(variants["contiguous"].values()) <= 16
