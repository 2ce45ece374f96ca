import numpy as np
import pytest
import torch

import fusedops
from fusedops import nn
from tests.harness import each_backend, launched, needs_kernels

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# Every one of these is in the operator list of TensorRT's ONNX parser.
STANDARD_OPS = """
    Add And AveragePool BatchNormalization Cast Concat Constant ConstantOfShape Conv Div Equal Expand EyeLike Gather
    Gemm Greater Identity LayerNormalization Less MatMul Max MaxPool Mod Mul Neg Pad Pow Range Reciprocal ReduceMax
    ReduceMean ReduceSum Relu Reshape Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Transpose Unsqueeze Where"""


class EveryBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stream = torch.nn.Sequential(nn.EFEM(8), nn.EFEM(8, True), nn.MSFFM(8))
        self.rectify = nn.MAGE(8)
        fusions = [nn.CMFFM(8, 2, 2), nn.CMFFM(8, 2, 1, "context"), nn.BiTE(8, 2, True, 2), nn.CSSA(8), nn.GAFF(8)]
        self.fusions = torch.nn.ModuleList(fusions)

    def forward(self, a, b):
        a, b = self.rectify(self.stream(a), b)
        return torch.cat([fusion(a, b) for fusion in self.fusions], dim=1)


def maps(batch=2, height=7, width=9):
    return tuple(torch.randn(batch, 8, height, width) for _ in range(2))


@each_backend
def test_a_trace_takes_the_pytorch_form_and_runs_at_other_sizes(backend):
    model, other = EveryBlock().eval(), maps(3, 11, 6)
    with fusedops.use_backend(backend):
        traced = torch.jit.trace(model, maps(), check_trace=False)
    assert "fusedops::" not in str(traced.inlined_graph) and "PythonOp" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(*other), model(*other), atol=1e-5, rtol=1e-4)


def test_torch_export_gives_plain_aten_with_dynamic_sizes():
    # In torch 2.11 any strided pool, and so `kv_stride`, fixes the width's remainder.
    model, other = EveryBlock().eval(), maps(3, 11, 6 if torch.__version__ >= "2.14" else 13)
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = torch.export.export(model, maps(), dynamic_shapes=(axes, axes))
    assert "torch.ops.fusedops" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*other), model(*other), atol=1e-5, rtol=1e-4)


@needs_kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="the maps are on the CPU")
def test_torch_export_under_the_triton_backend_keeps_the_kernels():
    model, inputs = nn.MAGE(8).eval(), maps()
    with fusedops.use_backend("triton"):
        program = torch.export.export(model, inputs)
    with launched() as names:
        found = program.module()(*inputs)
    assert "exchange_forward" in names
    torch.testing.assert_close(found, model(*inputs))


@pytest.mark.parametrize(
    ("dynamo", "opset", "free"), [(False, 12, False), (False, 18, False), (False, 18, True), (True, 18, True)]
)
def test_onnx_matches_at_a_size_that_5_does_not_divide_and_one_example_keeps_a_free_batch(
    tmp_path, dynamo, opset, free
):
    model, path = EveryBlock().eval(), str(tmp_path / "model.onnx")
    options = {"input_names": ["a", "b"], "dynamo": dynamo, "opset_version": opset, "verbose": False}
    options |= {"dynamic_axes": {"a": {0: "batch"}, "b": {0: "batch"}}} if free else {}
    with fusedops.use_backend("triton"):
        torch.onnx.export(model, maps(1 if free else 3), path, **options)
    assert {node.op_type for node in onnx.load(path).graph.node} <= set(STANDARD_OPS.split())
    inputs = maps(3)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"a": inputs[0].numpy(), "b": inputs[1].numpy()})
    np.testing.assert_allclose(found, model(*inputs).detach(), atol=1e-4, rtol=1e-4)


class Largest(torch.fx.Interpreter):
    """Runs a graph in float32 and notes the largest value that any step makes."""

    value = 0.0

    def run_node(self, node):
        result = super().run_node(node)
        if node.op == "call_function" and isinstance(result, torch.Tensor) and result.is_floating_point():
            self.value = max(self.value, result.abs().max().item())
        return result


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.MSFFM(8), lambda: (torch.full((1, 8, 40, 40), 200.0),)),
        (lambda: nn.CMFFM(8, 1, 1, "context"), lambda: tuple(10 + 10 * x for x in maps(1, 200, 400))),
    ],
    ids=["dynamic conv at 200", "context attention at 80,000 tokens"],
)
def test_exported_graphs_stay_in_half_range(make, inputs):
    model, inputs = make().eval(), inputs()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(*inputs)
    graph = Largest(torch.export.export(model.eval(), inputs).module())
    torch.testing.assert_close(graph.run(*inputs), model(*inputs), atol=2e-2, rtol=2e-2)
    assert graph.value < torch.finfo(torch.float16).max
