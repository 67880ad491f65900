"""Event-driven synapses, and neurons. Arrays are contiguous and (height, width, channels)."""

from typing import Any

import numba
import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload

from hsvt_deploy.sims.engine.sparse_intrinsics import MASK_BITS, add_rows, nonzero_mask
from hsvt_deploy.sims.engine.threads import across_threads, stretch


@across_threads
def convolve(
    threads: int, x: np.ndarray, weights: np.ndarray, bias: np.ndarray, geometry: np.ndarray, out: np.ndarray
) -> None:
    """For each output pixel, list the inputs that are not zero and add up their rows of weights.

    weights: (kernel rows, kernel columns, inputs, outputs). geometry: the stride, padding and dilation pairs.
    """
    for thread in prange(threads):
        _convolve(stretch(len(out), thread, threads), x, weights, bias, geometry, out)


@numba.njit(cache=True, nogil=True)
def _convolve(
    band: tuple[int, int], x: np.ndarray, weights: np.ndarray, bias: np.ndarray, geometry: np.ndarray, out: np.ndarray
) -> None:
    height, width, channels = x.shape
    kernel_rows, kernel_columns, _, outputs = weights.shape
    (stride_y, stride_x), (padding_y, padding_x), (dilation_y, dilation_x) = geometry
    flat = x.reshape(-1)
    rows = np.empty(kernel_rows * kernel_columns * channels, np.uint32)
    values = np.empty(len(rows), np.float32)
    for out_y in range(band[0], band[1]):
        for out_x in range(out.shape[1]):
            count = 0
            for kernel_y in range(kernel_rows):
                y = out_y * stride_y - padding_y + kernel_y * dilation_y
                for kernel_x in range(kernel_columns):
                    column = out_x * stride_x - padding_x + kernel_x * dilation_x
                    if 0 <= y < height and 0 <= column < width:
                        first_row = (kernel_y * kernel_columns + kernel_x) * channels
                        count = _list_nonzero(
                            flat, (y * width + column) * channels, channels, first_row, outputs, rows, values, count
                        )
            _sum_rows(weights, bias, rows, values, count, out, (out_y * out.shape[1] + out_x) * outputs)


@numba.njit(inline="always")
def _list_nonzero(
    flat: np.ndarray,
    start: int,
    length: int,
    first_row: int,
    outputs: int,
    rows: np.ndarray,
    values: np.ndarray,
    count: int,
) -> int:
    for offset in range(0, length, MASK_BITS):
        at = start + offset
        if at + MASK_BITS <= len(flat):
            mask = nonzero_mask(flat, at, length - offset)
        else:
            mask = np.uint64(0)
            for bit in range(min(length - offset, MASK_BITS)):
                mask |= np.uint64(flat[at + bit] != 0) << np.uint64(bit)
        while mask:
            index = np.int64(trailing_zeros(mask))
            mask &= mask - np.uint64(1)
            # Unsigned indices spare Numba's check for negative ones.
            rows[np.uint64(count)] = (first_row + offset + index) * outputs
            values[np.uint64(count)] = flat[np.uint64(at + index)]
            count += 1
    return count


@numba.njit(inline="always")
def _sum_rows(
    weights: np.ndarray, bias: np.ndarray, rows: np.ndarray, values: np.ndarray, count: int, out: np.ndarray, at: int
) -> None:
    outputs, done = len(bias), 0
    while done < outputs:
        if outputs - done >= 128:
            add_rows(128, out, at + done, bias, weights, done, rows, values, count)
            done += 128
        elif outputs - done >= 64:
            add_rows(64, out, at + done, bias, weights, done, rows, values, count)
            done += 64
        elif outputs - done >= 32:
            add_rows(32, out, at + done, bias, weights, done, rows, values, count)
            done += 32
        elif outputs - done >= 8:
            add_rows(8, out, at + done, bias, weights, done, rows, values, count)
            done += 8
        else:
            add_rows(1, out, at + done, bias, weights, done, rows, values, count)
            done += 1


def _of_neuron(parameter: Any, index: Any) -> Any:
    """A parameter that is one number for all neurons, or an array. Exists in compiled code alone."""


@overload(_of_neuron, strict=False)
def _compile_of_neuron(parameter: Any, index: Any) -> Any:
    if isinstance(parameter, numba.types.Array):
        return lambda parameter, index: parameter[index]
    return lambda parameter, index: parameter


@across_threads
def fire(threads: int, current: np.ndarray, potential: np.ndarray, spikes: np.ndarray, parameters: Any) -> None:
    """v = decay * v + gain * current + leak; spike = v > threshold; v = reset where it spiked.

    Arrays are flat. parameters: decay, gain, leak, threshold and reset, as five numbers or five rows.
    """
    for thread in prange(threads):
        _fire(stretch(len(potential), thread, threads), current, potential, spikes, parameters)


@numba.njit(cache=True, nogil=True)
def _fire(
    band: tuple[int, int], current: np.ndarray, potential: np.ndarray, spikes: np.ndarray, parameters: Any
) -> None:
    decay, gain, leak, threshold, reset = parameters[0], parameters[1], parameters[2], parameters[3], parameters[4]
    for i in range(np.uint64(band[0]), np.uint64(band[1])):
        v = _of_neuron(decay, i) * potential[i] + _of_neuron(gain, i) * current[i] + _of_neuron(leak, i)
        fired = v > _of_neuron(threshold, i)
        spikes[i] = fired
        potential[i] = _of_neuron(reset, i) if fired else v
