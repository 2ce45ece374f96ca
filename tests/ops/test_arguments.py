import pytest
import torch

import fusedops
from fusedops import batch_norm_act as norm
from fusedops import bidirectional_cross_attention as attend
from fusedops import dynamic_dilated_conv as convolve
from fusedops import gated_exchange as exchange
from fusedops import hybrid_pool_diff_conv as pool
from tests.harness import as_tuple, each_backend
from tests.ops.calls import OPS, each_op, inputs_of

Z = torch.zeros
X, MIX, TAPS = Z(2, 4, 5, 6), Z(()), Z(4, 1, 3, 3)
GATES = (Z(2, 2, 4), Z(2, 2, 5, 6))
QKV = (Z(2, 7, 2, 8),) * 3

REFUSALS = [
    (lambda: pool(X[0], X, MIX, TAPS), ValueError, r"x must have shape \(B, C, H, W\), got \(4, 5, 6\)"),
    (lambda: pool(X.long(), X, MIX, TAPS), TypeError, "x must be float32.*got torch.int64"),
    (lambda: pool(X[:, :, :0], X, MIX, TAPS), ValueError, r"only B allowed to be 0, got \(2, 4, 0, 6\)"),
    (lambda: pool(X, X[:1], MIX, TAPS), ValueError, r"base must have shape \(2, 4, 5, 6\), got \(1, 4, 5, 6\)"),
    (lambda: pool(X, X.half(), MIX, TAPS), TypeError, "base must have dtype torch.float32, got torch.float16"),
    (lambda: pool(X, X, 0.5, TAPS), TypeError, "mix must be a tensor, got float"),
    (lambda: pool(X, X, Z(3), TAPS), ValueError, r"mix must have shape \(\) or \(4,\), got \(3,\)"),
    (lambda: pool(X, X, MIX, Z(4, 2, 3, 3)), ValueError, r"weight must have shape \(4, 1, 3, 3\) or \(4, 4, 3, 3\)"),
    (lambda: pool(X, X, MIX, TAPS.to("meta")), ValueError, "weight must be on device cpu.*got meta"),
    (lambda: pool(X, X, MIX, TAPS, Z(5)), ValueError, r"bias must have shape \(4,\), got \(5,\)"),
    (lambda: convolve(X, Z(2, 4, 4, 4)), ValueError, r"kernel must have shape \(2, 4, 3, 3\) or .*got \(2, 4, 4, 4\)"),
    (lambda: convolve(X, dilations=()), ValueError, r"dilations must be a non-empty tuple.*got \(\)"),
    (lambda: convolve(X, dilations=(1, 0)), ValueError, "dilations must be a positive integer, got 0"),
    (lambda: convolve(X, scale=Z(())), TypeError, "scale must be a number, got Tensor"),
    (lambda: convolve(X, scale=float("nan")), ValueError, "scale must be finite, got nan"),
    (lambda: exchange(X, X, *GATES[::-1]), ValueError, r"channel_gates must have shape \(2, 2, 4\)"),
    (lambda: exchange(X, X, GATES[0], X), ValueError, r"spatial_gates must have shape \(2, 2, 5, 6\)"),
    (lambda: exchange(X, X, *GATES, combine="sum"), ValueError, "combine must be one of 'product', 'mean', got 'sum'"),
    (lambda: norm(X, None, None), TypeError, "running_mean must be a tensor, got NoneType"),
    (lambda: norm(X, Z(4), None, training=True), TypeError, "running_var must be a tensor, got NoneType"),
    (lambda: norm(X, Z(4), Z(5)), ValueError, r"running_var must have shape \(4,\), got \(5,\)"),
    (lambda: norm(X.half(), Z(4), Z(4).half()), TypeError, "running_var must have running_mean's dtype"),
    (lambda: norm(X, Z(4, requires_grad=True), Z(4)), ValueError, "running_mean must not require a gradient"),
    (lambda: norm(X, Z(4), Z(4), Z(3)), ValueError, r"weight must have shape \(4,\), got \(3,\)"),
    (lambda: norm(X, Z(4), Z(4), residual=X[:1]), ValueError, r"residual must have shape \(2, 4, 5, 6\)"),
    (lambda: norm(X[:1, :, :1, :1], None, None, training=True), ValueError, "more than one value in each channel"),
    (lambda: norm(X, Z(4), Z(4), momentum=None), TypeError, "momentum must be a number, got NoneType"),
    (lambda: norm(X, Z(4), Z(4), training=True, eps=0), ValueError, "eps must be positive"),
    (lambda: norm(X, Z(4), Z(4), activation="gelu"), ValueError, "activation must be one of 'silu', 'relu', None"),
    (lambda: attend(QKV[:2], QKV), ValueError, r"a must be a tuple \(q, k, v\), got 2 items"),
    (lambda: attend(QKV, QKV[0]), TypeError, r"b must be a tuple \(q, k, v\), got Tensor"),
    (
        lambda: attend(QKV, (Z(2, 7, 4, 4),) * 3),
        ValueError,
        r"q of b must have shape \(2, 7, 2, 8\), got \(2, 7, 4, 4\)",
    ),
    (lambda: attend((*QKV[:2], Z(2, 6, 2, 8)), QKV), ValueError, r"v of a must have shape \(2, 7, 2, 8\)"),
    (lambda: attend(*[(Z(1, 2, 1, 129),) * 3] * 2), ValueError, "head width d of 1 to 128, got 129"),
    (lambda: attend(QKV, QKV, residuals=(QKV[0], X)), ValueError, r"residuals\[1\] must have shape"),
    (
        lambda: attend(QKV, QKV, gates=(Z(3), None)),
        ValueError,
        r"gates\[0\] .* broadcasts to \(2, 7, 2, 8\), got \(3,\)",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[message[:30] for *_, message in REFUSALS])
def test_refusals_name_the_argument_what_came_and_what_is_needed(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@each_backend
@each_op
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(backend, name):
    leaves = [x.requires_grad_() for x in inputs_of(name, batch=0)]
    with fusedops.use_backend(backend):
        outputs = as_tuple(OPS[name](*leaves))
    expected = as_tuple(OPS[name](*inputs_of(name, batch=1)))
    assert [out.shape for out in outputs] == [(0, *out.shape[1:]) for out in expected]
    grads = torch.autograd.grad(sum(out.sum() for out in outputs), leaves)
    assert all(grad.shape == leaf.shape and (grad == 0).all() for grad, leaf in zip(grads, leaves))
