"""Operations on each row by itself: norms, activations and the blending of streams."""

from __future__ import annotations

import math

import numpy as np

from stages.kernels.cpu.jit import Floats, elementwise, helper, kernel, parallel
from stages.kernels.cpu.vectors import Value

ZERO, ONE = np.float32(0), np.float32(1)  # a plain literal would make the arithmetic float64
_THREAD_VALUES = 1 << 15  # fewer take less time than waking the other threads


def _exp(x: Value) -> Value:
    """Return e**x, within float32's range, as 2**whole times a series. libm's is not vectorised."""
    power = (x * math.log2(math.e)).at_least(-126.0).at_most(126.0)
    whole = power.math("rint")
    rest, series = power - whole, x.like(0)
    for order in range(7, -1, -1):
        series = series.times_plus(rest, math.log(2) ** order / math.factorial(order))
    return series * ((whole.astype(np.int32) + 127) << 23).view(np.float32)


exp = elementwise(_exp)
sigmoid = elementwise(lambda x: x.like(1) / (_exp(-x) + 1))
silu = elementwise(lambda x: x / (_exp(-x) + 1))


@helper
def threads_for(values: int, threads: int) -> int:
    return threads if values >= _THREAD_VALUES else 1


@helper
def dot(left: Floats, right: Floats) -> np.float32:
    total = ZERO
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@helper
def copy(source: Floats, target: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@helper
def add_scaled(source: Floats, scale: np.float32, target: Floats) -> None:
    for i in range(len(source)):
        target[i] += source[i] * scale


@helper
def rms_norm(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """An empty `weight` stands for no norm."""
    if len(weight) == 0:
        copy(x, out)
        return
    scale = np.float32(1 / math.sqrt(dot(x, x) / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@parallel
def _add_norm_row(
    row: int,
    _: int,
    streams: Floats,
    update: Floats,
    inject: Floats,
    scale: float,
    weight: Floats,
    eps: float,
    added: Floats,
    normed: Floats,
) -> None:
    width = update.shape[1] if len(update) else weight.shape[1]
    count = streams.shape[1] // width
    for stream in range(count):
        part = slice(stream * width, (stream + 1) * width)
        copy(streams[row, part], added[row, part])
        if len(update):
            gate = 2 * sigmoid(inject[row, stream] / count) if len(inject) else 1
            add_scaled(update[row], np.float32(gate * scale), added[row, part])
        if len(weight):
            rms_norm(added[row, part], weight[stream], eps, normed[row, part])


@kernel
def add_norm(
    streams: Floats,
    update: Floats,
    inject: Floats,
    scale: float,
    weight: Floats,
    eps: float,
    added: Floats,
    normed: Floats,
    threads: int,
) -> None:
    """An absent `update`, `inject` or `weight` has no rows."""
    arguments = (streams, update, inject, scale, weight, eps, added, normed)
    _add_norm_row(len(streams), threads_for(streams.size, threads), arguments)


@kernel
def add_gated(x: Floats, gates: Floats, out: Floats) -> None:
    """Add each row of `x`, times the sigmoid of the last column of `gates`."""
    for row in range(len(x)):
        add_scaled(x[row], sigmoid(gates[row, -1]), out[row])


@kernel
def activate_mix(projected: Floats, streams: int, low: Floats) -> None:
    """Activate the first columns of a hyper-connection's projection."""
    for row in range(len(low)):
        for i in range(low.shape[1]):
            low[row, i] = silu(projected[row, i] / np.float32(streams))


@parallel
def _blend_row(row: int, _: int, gates: Floats, normed: Floats, out: Floats) -> None:
    width = out.shape[1]
    share, blended = np.float32(width / normed.shape[1]), out[row]
    for first in range(0, normed.shape[1], width):
        gate, stream = gates[row, first:], normed[row, first:]
        for i in range(width):
            blended[i] += sigmoid(gate[i]) * stream[i] * share


@kernel
def blend_streams(gates: Floats, normed: Floats, out: Floats, threads: int) -> None:
    """Add the mean of the gated streams to `out`."""
    _blend_row(len(out), threads_for(gates.size, threads), (gates, normed, out))
