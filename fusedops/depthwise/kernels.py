"""Kernels of the depthwise 3x3 and its activation. See `frames.strips` for what a lane is."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.rows import add_tap_gradients, convolve_row, flipped, load_row, rectified, store_row, zero_row
from fusedops.frames.strips import (
    Strips,
    find_lanes,
    load_taps,
    map_view,
    owns,
    stencil_kernel,
    store_sums,
    strip_start,
)


@triton.jit
def _normal_cdf(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@stencil_kernel
def depthwise_forward(
    x, out, weight, bias, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    RECTIFY: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """out = activation(conv3x3(x or relu(x)) + bias). Each input row is added to the three output rows it touches."""
    lanes = find_lanes(channels, height, width, rows, 1, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, out_start = strip_start(x, lanes), strip_start(out, lanes)
    taps = load_taps(weight, lanes, 9)
    offset = zero_row(lanes, 1)[0] if bias is None else load_taps(bias, lanes, 1)[0]
    older, newer = zero_row(lanes, COLUMNS), zero_row(lanes, COLUMNS)
    next_row = load_row(x, x_start, -1, lanes, 1, COLUMNS)
    for first_step in range(-1, rows + 1, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            row, next_row = rectified(next_row, RECTIFY), load_row(x, x_start, step + 1, lanes, 1, COLUMNS)
            convolved, older, newer = convolve_row(row, taps, older, newer, offset)
            result = ()
            for j in tl.static_range(COLUMNS):
                value = convolved[j]
                if ACTIVATION == "relu":
                    value = tl.where(value < 0, 0.0, value)
                elif ACTIVATION == "gelu":
                    value *= _normal_cdf(value)
                result += (value,)
            store_row(out, out_start, step - 1, lanes, result)


@stencil_kernel
def depthwise_backward(
    grad, x, grad_x, weight, bias, tap_sums, bias_sums, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    RECTIFY: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Every gradient from one read of `grad` and x. The activation's input is recomputed, with a column of halo."""
    lanes = find_lanes(channels, height, width, rows, 2, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    grad_x_start = None if grad_x is None else strip_start(grad_x, lanes)
    zero = zero_row(lanes, 1)[0]
    taps = load_taps(weight, lanes, 9)
    transposed = flipped(taps)
    offset = zero if bias is None else load_taps(bias, lanes, 1)[0]
    x_rows = (zero_row(lanes, COLUMNS + 4), zero_row(lanes, COLUMNS + 4))
    older, newer = zero_row(lanes, COLUMNS), zero_row(lanes, COLUMNS)
    tap_totals, bias_total = zero_row(lanes, 9), zero

    next_row, next_grad = load_row(x, x_start, -2, lanes, 2, COLUMNS), zero_row(lanes, COLUMNS + 2)
    for first_step in range(-2, rows + 2, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            below, next_row = rectified(next_row, RECTIFY), load_row(x, x_start, step + 1, lanes, 2, COLUMNS)
            incoming, next_grad = next_grad, load_row(grad, grad_start, step, lanes, 1, COLUMNS)
            window = x_rows + (below,)
            to_conv = ()
            for j in tl.static_range(COLUMNS + 2):
                value = incoming[j]
                if ACTIVATION != "none":
                    z = offset
                    for tap in tl.static_range(9):
                        z = tl.fma(taps[tap], window[tap // 3][j + tap % 3], z)
                    if ACTIVATION == "relu":
                        value = tl.where(z <= 0, 0.0, value)
                    else:
                        value *= _normal_cdf(z) + z * 0.3989422804014327 * tl.exp2(z * z * -0.7213475204444817)
                to_conv += (value,)

            owned, centre_owned = (), owns(lanes, step - 1)
            for j in tl.static_range(COLUMNS):
                owned += (tl.where(centre_owned, to_conv[j + 1], 0.0),)
                bias_total += owned[j]
            if tap_sums is not None:
                tap_totals = add_tap_gradients(tap_totals, owned, window, 2)
            if grad_x is not None:
                result, older, newer = convolve_row(to_conv, transposed, older, newer, zero)
                passed = ()
                for j in tl.static_range(COLUMNS):
                    passed += (tl.where(window[0][j + 2] <= 0, 0.0, result[j]) if RECTIFY else result[j],)
                store_row(grad_x, grad_x_start, step - 2, lanes, passed)
            x_rows = window[1:]

    if tap_sums is not None:
        store_sums(tap_sums, lanes, tap_totals)
    if bias_sums is not None:
        store_sums(bias_sums, lanes, (bias_total,))


def _shares(a: Tensor, b: Tensor | None) -> list[tuple[Tensor, slice]]:
    """Each map, and which of the joint channels are its own."""
    return [(a, slice(0, a.shape[1]))] + ([] if b is None else [(b, slice(a.shape[1], None))])


def _parameters(weight: Tensor, bias: Tensor | None, share: slice) -> tuple[Tensor, Tensor | None]:
    return weight[share].contiguous(), None if bias is None else bias[share].contiguous()


def forward(
    outputs: list[Tensor],
    a: Tensor,
    b: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rectify: bool,
    activation: str,
) -> None:
    for x, share in _shares(a, b):
        arguments = (map_view(x), map_view(outputs[0][:, share]), *_parameters(weight, bias, share))
        Strips("depthwise_forward", x).launch(depthwise_forward, *arguments, RECTIFY=rectify, ACTIVATION=activation)


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    a: Tensor,
    b: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rectify: bool,
    activation: str,
    needs: list[bool],
) -> None:
    *map_grads, grad_weight, grad_bias = outputs
    sums = []
    for (x, share), grad_x in zip(_shares(a, b), map_grads):
        strips = Strips("depthwise_backward", x)
        tap_sums = bias_sums = None
        if grad_weight is not None:
            sums.append((tap_sums := strips.partial_sums(9), grad_weight[share].view(-1, 9)))
        if grad_bias is not None:
            sums.append((bias_sums := strips.partial_sums(1)[..., 0], grad_bias[share]))
        arguments = (
            *map(map_view, (grad[:, share], x, grad_x)),
            *_parameters(weight, bias, share),
            tap_sums,
            bias_sums,
        )
        strips.launch(depthwise_backward, *arguments, RECTIFY=rectify, ACTIVATION=activation)
    sum_into(*sums)
