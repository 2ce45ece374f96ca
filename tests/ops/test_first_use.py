"""`auto` on a card that it has never seen. Without a GPU the interpreter plays the card."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import cases, selfcheck
from fusedops.nn.functional import sigmoid_gate
from fusedops.runtime import backend, configs, first_use, hardware, launch, verdicts
from tests.harness import DEVICE, needs_kernels, random
from tests.ops.calls import OPS, inputs_of

pytestmark = needs_kernels


class Card:
    """Counts the launches of the check and of the caller apart. `spoil(kernel, tensors)` runs after each."""

    def __init__(self):
        self.checking, self.own, self.spoil = [], [], lambda kernel, tensors: None

    def __call__(self, kernel, programs, args, options):
        in_check = threading.current_thread().name.startswith("fusedops-check")
        (self.checking if in_check else self.own).append(kernel.__name__)
        if hardware.is_interpreting():
            launch.interpret(kernel, programs, args, options)
        else:
            kernel[(programs,)](*args, **options)
        tensors = []
        launch.map_tensors(tensors.append, args)
        self.spoil(kernel.__name__, tensors)

    def restart(self):
        """As a new process finds things."""
        for memory in (verdicts.known, backend._explained, self.checking, self.own):
            memory.clear()


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "known", {})
    monkeypatch.setattr(backend, "_explained", set())
    monkeypatch.setattr(hardware, "is_gpu", lambda device: device.type == DEVICE.type)
    monkeypatch.setattr(hardware, "why_kernels_do_not_suit", lambda device: None)
    monkeypatch.setattr(launch, "interceptor", Card())
    return launch.interceptor


def stored():
    return sorted(verdicts.folder().glob("verdicts/*"))


def gate(dtype=torch.float32, **layout):
    """Run the op forward and backward, and require the right answer from whichever form ran."""
    x = random(1, 4, 3, 5, dtype=dtype, **layout).requires_grad_()
    found, expected = ([out, *torch.autograd.grad(out.sum(), x)] for out in (sigmoid_gate(x, x), x + x * x.sigmoid()))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def failing(error, name="sigmoid_gate_backward"):
    def spoil(kernel, tensors):
        if kernel == name:
            raise error

    return spoil


def compile_error():
    from triton.runtime.errors import OutOfResources

    return OutOfResources(2**20, 2**16, "shared memory")


def test_a_right_kernel_is_checked_once_and_then_trusted_by_later_processes(card, caplog):
    gate()
    checked = list(card.checking)
    gate()
    assert "sigmoid_gate_backward" in checked and card.checking == checked and len(card.own) == 4
    card.restart()
    gate()
    assert card.own and not card.checking and len(stored()) == 1 and not caplog.messages


@pytest.mark.parametrize("wrong", ["sigmoid_gate_forward", "sigmoid_gate_backward", "add_maps"])
@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_kernel_is_never_used_and_every_process_says_so_once(card, caplog, wrong, factor):
    card.spoil = lambda kernel, tensors: tensors[-1].detach().mul_(factor) if kernel == wrong else None
    for first_process in (True, False):
        gate()
        gate()
        assert not card.own and bool(card.checking) == first_process
        (message,) = caplog.messages
        assert "PyTorch form: the kernels of sigmoid_gate (float32, contiguous) disagree" in message
        card.restart()
        caplog.clear()
    OPS["exchange"](*inputs_of("exchange", batch=1))
    assert card.own == ["exchange_forward"]


@pytest.mark.parametrize(
    ("error", "lasting"),
    [
        (compile_error, True),
        (lambda: RuntimeError("CUDA error: an illegal memory access was encountered"), True),
        (lambda: OSError("No space left on device"), False),
    ],
)
def test_a_kernel_that_fails_is_not_used_but_only_its_own_fault_is_stored(card, caplog, error, lasting):
    card.spoil = failing(error())
    gate()
    assert not card.own and f"failed to run on {random(1).device}: {type(error()).__name__}" in caplog.text
    assert len(stored()) == lasting


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_no_verdict(card, caplog, error):
    card.spoil = failing(error)
    gate()
    assert not card.own and not stored() and "no memory to check" in caplog.text
    card.spoil = lambda kernel, tensors: None
    gate()
    assert card.own


def test_a_capture_takes_the_pytorch_form_unless_a_verdict_is_at_hand(card, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "is_capturing", lambda device: True)
        gate()
    assert not card.own and not card.checking and "run a step before capturing" in caplog.text
    gate()
    card.restart()
    monkeypatch.setattr(hardware, "is_capturing", lambda device: True)
    gate()
    assert card.own and not card.checking


def test_a_compile_that_fails_later_raises_once_and_then_the_op_is_given_up(card, caplog):
    gate()
    gate(torch.float16)
    card.spoil = failing(error := compile_error())
    with pytest.raises(type(error)):
        gate()
    assert "run the step again" in caplog.text
    card.restart()
    gate()
    assert not card.own and not card.checking
    card.spoil = lambda kernel, tensors: None
    gate(torch.float16)
    assert card.own


def test_whatever_changes_the_compiled_code_is_checked_anew(card, monkeypatch):
    def checks(**call):
        card.restart()
        gate(**call)
        return bool(card.checking)

    assert [checks(), checks(), checks(dtype=torch.float16), checks(layout=torch.channels_last)] == [1, 0, 1, 1]
    tuned = configs.Tuning({"sigmoid_gate/contiguous/32": {"warps": 2}}, frozenset())
    for owner, name, value in [
        (torch, "__version__", "9.0"),
        (hardware, "triton_version", lambda: "9.0"),
        (hardware, "assumed_architecture", "sm_99"),
        (verdicts, "source_digest", lambda: "edited"),
        (configs, "tuning", lambda architecture: tuned),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert checks(), name
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    assert checks()


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe{", b"[]", b'{"fault": null}', b'{"subject": {}, "fault": null}'])
def test_a_damaged_verdict_is_replaced(card, damage):
    gate()
    (path,) = stored()
    path.write_bytes(damage)
    card.restart()
    gate()
    assert card.checking and stored() == [path] and json.loads(path.read_text())["subject"]["torch"]


def test_a_cache_that_cannot_be_written_costs_only_the_check(card, caplog):
    verdicts.folder().write_text("a file, where the folder should be")
    gate()
    card.checking.clear()
    gate()
    assert card.own and not card.checking and not caplog.messages


def test_threads_share_one_check(card):
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda _: backend.runs_kernels("sigmoid_gate", random(1, 4, 3, 5)), range(4))) == [True] * 4
        )
    assert card.checking.count("sigmoid_gate_forward") == 1


def test_the_check_neither_sees_nor_changes_the_callers_state(card):
    def state():
        generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if DEVICE.type == "cuda" else [])]
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(DEVICE.type)
        return [x.tolist() for x in generators], modes, fusedops.get_backend()

    x, seen = random(1, 4, 3, 5), set()
    card.spoil = lambda kernel, tensors: seen.update(x.dtype for x in tensors if x.is_floating_point())
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: pytest.fail("saw a saved tensor"), lambda x: x)
    with hooks, torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode(), torch.device("meta"):
        before = state()
        assert backend.runs_kernels("gate_inputs", x) and state() == before
    assert "pixel_head_backward" in card.checking and seen == {torch.float32}


def test_a_first_use_within_a_checkpoint_or_a_backward_pass(card):
    x = random(1, 4, 3, 5).requires_grad_()
    out = checkpoint(sigmoid_gate, x, x, use_reentrant=False)
    verdicts.known.clear()
    stored()[0].unlink()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad((x + x * x.sigmoid()).sum(), x))
    assert card.checking.count("sigmoid_gate_backward") == 2


def test_fake_tensors_get_a_real_check(card):
    with FakeTensorMode():
        sigmoid_gate(*[torch.empty(1, 4, 3, 5, device=DEVICE)] * 2)
    assert card.checking and not card.own and list(verdicts.known.values()) == [None]


@pytest.mark.parametrize(("name", "right"), [("exchange", True), ("exchange", False), ("attention", True)])
def test_a_first_use_under_torch_compile_breaks_no_graph(card, name, right):
    torch.compiler.reset()
    if not right:
        card.spoil = lambda kernel, tensors: [x.detach().zero_() for x in tensors]
    inputs = inputs_of(name)
    found = torch.compile(OPS[name], backend="eager", fullgraph=True, dynamic=True)(*inputs)
    assert card.checking and bool(card.own) == right
    with fusedops.use_backend("torch"):
        torch.testing.assert_close(found, OPS[name](*inputs), atol=1e-4, rtol=1e-4)


def test_the_check_before_training_shares_the_verdicts(card, monkeypatch):
    monkeypatch.setattr(cases, "OP_NAMES", ("sigmoid_gate",))
    selfcheck.require_correct_kernels(DEVICE, [torch.float32])
    assert not card.checking  # `auto` checks only what is used.
    gate()
    card.restart()
    card.spoil = lambda kernel, tensors: tensors[-1].detach().zero_()
    with fusedops.use_backend("triton"), pytest.raises(RuntimeError, match="--backend torch") as refusal:
        selfcheck.require_correct_kernels(DEVICE, [torch.float32])
    assert "channels_last) disagree" in str(refusal.value) and "contiguous" not in str(refusal.value)


def test_a_fresh_check_overturns_a_stored_fault(card, monkeypatch):
    monkeypatch.setattr(cases, "OP_NAMES", ("sigmoid_gate",))
    card.spoil = failing(compile_error())
    gate()
    card.spoil = lambda kernel, tensors: None
    assert all(result.passed for result in selfcheck.check(random(1).device, "triton", [torch.float32]))
    card.restart()
    gate()
    assert card.own and not card.checking


def test_the_table_has_every_op():
    source = "".join(path.read_text() for path in Path(fusedops.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'runs_kernels\("(\w+)"', source)) == set(cases.OP_NAMES)
    launchers = set(re.findall(r'"(fusedops\.\w+\.\w+:\w+)"', source)) - {"fusedops.package.module:function"}
    assert set(map(first_use.op_in, launchers)) == set(cases.OP_NAMES)


def test_auto_leaves_wide_float32_heads_to_sdpa(card, caplog):
    stream = [random(1, 3, 1, 40)] * 3
    fusedops.bidirectional_cross_attention(stream, stream)
    assert not card.own and not card.checking and "float32 heads wider than 32" in caplog.text
