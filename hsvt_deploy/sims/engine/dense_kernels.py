"""The fused kernels of the ANN partitions. Arrays are contiguous float32, with channels last."""

import numba
import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros

from hsvt_deploy.sims.engine.matrix_product import PANEL, ROWS, multiply
from hsvt_deploy.sims.engine.sparse_intrinsics import MASK_BITS, nonzero_mask
from hsvt_deploy.sims.engine.threads import across_threads, stretch
from hsvt_deploy.sims.engine.vectors import LANES, exp, filled, larger, largest, load, sigmoid, store, tanh, total

_BLOCK = 4 * ROWS  # pixels whose inputs stay in the first cache while the weights pass by


@across_threads
def convolve(
    threads: int, rows: np.ndarray, depth: int, weights: np.ndarray, bias: np.ndarray, out: np.ndarray, silu: bool
) -> None:
    """rows: (taps, pixels) addresses. weights: panels of columns, each (taps * depth, its width). out: (pixels, columns)."""
    for thread in prange(threads):
        _convolve(thread, threads, rows, depth, weights, bias, out, silu)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _convolve(
    thread: int,
    threads: int,
    rows: np.ndarray,
    depth: int,
    weights: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    silu: bool,
) -> None:
    (pixels, columns), length = out.shape, len(rows) * depth
    panels = (columns + PANEL - 1) // PANEL
    groups, own_panels, block = stretch(pixels // ROWS, thread, threads), (0, panels), _BLOCK
    if (
        pixels <= 2 * columns and panels % threads == 0
    ):  # the weights are the larger part, so they are what is shared out
        groups, own_panels, block = (0, pixels // ROWS), stretch(panels, thread, threads), pixels
    for start in range(groups[0] * ROWS, groups[1] * ROWS, block):
        stop = min(start + block, groups[1] * ROWS)
        for column in range(own_panels[0] * PANEL, min(own_panels[1] * PANEL, columns), PANEL):
            width = min(PANEL, columns - column)
            panel, shift = np.int64(weights.ctypes.data) + 4 * column * length, 4 * column
            multiply(
                rows,
                start,
                stop,
                depth,
                panel,
                width,
                np.int64(bias.ctypes.data) + shift,
                np.int64(out.ctypes.data) + shift,
                columns,
            )
            if silu:
                for pixel in range(start, stop):
                    for at in range(pixel * columns + column, pixel * columns + column + width, LANES):
                        x = load(out, at, LANES, 0)
                        store(out, at, LANES, x * sigmoid(x))


@across_threads
def convolve_events(
    threads: int, counts: np.ndarray, weights: np.ndarray, bias: np.ndarray, geometry: np.ndarray, out: np.ndarray
) -> None:
    """Add each non-zero count's weights to the outputs that see it.

    counts: uint8 (channels, height, width), with 64 readable bytes after it. weights: (channels, kernel rows,
    kernel columns, outputs). geometry: the stride and padding pairs. out: (rows, columns, outputs).
    """
    for thread in prange(threads):
        _convolve_events(stretch(len(out), thread, threads), counts, weights, bias, geometry, out)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _convolve_events(
    band: tuple[int, int],
    counts: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    geometry: np.ndarray,
    out: np.ndarray,
) -> None:
    (channels, height, width), (_, kernel_rows, kernel_columns, outputs) = counts.shape, weights.shape
    (stride_y, stride_x), (padding_y, padding_x) = geometry
    out_width = out.shape[1]
    # The output columns that see each input column.
    lowest = np.maximum((np.arange(width) + padding_x - kernel_columns) // stride_x + 1, 0)
    highest = np.minimum((np.arange(width) + padding_x) // stride_x, out_width - 1)
    for pixel in range(band[0] * out_width, band[1] * out_width):
        for c in range(0, outputs, LANES):
            store(out, pixel * outputs + c, outputs - c, load(bias, c, outputs - c, 0))
    for y in range(
        max(band[0] * stride_y - padding_y, 0), min((band[1] - 1) * stride_y - padding_y + kernel_rows, height)
    ):
        out_rows = (
            max((y + padding_y - kernel_rows) // stride_y + 1, band[0]),
            min((y + padding_y) // stride_y + 1, band[1]),
        )
        for channel in range(channels):
            for start in range(0, width, MASK_BITS):
                mask = nonzero_mask(counts, (channel * height + y) * width + start, width - start)
                while mask:
                    x = start + np.int64(trailing_zeros(mask))
                    mask &= mask - np.uint64(1)
                    count = filled(np.float32(counts[channel, y, x]))
                    for out_y in range(out_rows[0], out_rows[1]):
                        line = (
                            (channel * kernel_rows + y + padding_y - out_y * stride_y) * kernel_columns + x + padding_x
                        )
                        for out_x in range(lowest[x], highest[x] + 1):
                            source, target = (line - out_x * stride_x) * outputs, (out_y * out_width + out_x) * outputs
                            for c in range(0, outputs, LANES):
                                added = count * load(weights, source + c, outputs - c, 0)
                                store(out, target + c, outputs - c, load(out, target + c, outputs - c, 0) + added)


@across_threads
def add_scaled(threads: int, x: np.ndarray, scale: np.ndarray, branch: np.ndarray, out: np.ndarray) -> None:
    """out = x + scale * branch, over (tokens, channels)."""
    tokens, channels = out.shape
    for thread in prange(threads):
        start, stop = stretch(tokens, thread, threads)
        for token in range(start, stop):
            for c in range(0, channels, LANES):
                at, left = token * channels + c, channels - c
                store(out, at, left, load(x, at, left, 0) + load(scale, c, left, 0) * load(branch, at, left, 0))


@across_threads
def layer_norm(
    threads: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, out: np.ndarray
) -> None:
    """Over the channels of (tokens, channels)."""
    for thread in prange(threads):
        _layer_norm(stretch(len(out), thread, threads), x, weight, bias, epsilon, out)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _layer_norm(
    band: tuple[int, int], x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, out: np.ndarray
) -> None:
    channels = out.shape[1]
    share, means, gains = np.float32(1 / channels), np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    # One pass at a time over several tokens, so that the processor overlaps their long chains of sums.
    for first in range(band[0], band[1], _BLOCK):
        count = min(_BLOCK, band[1] - first)
        for i in range(count):
            sums = filled(0)
            for c in range(0, channels, LANES):
                sums = sums + load(x, (first + i) * channels + c, channels - c, 0)
            means[i] = total(sums) * share
        for i in range(count):
            squares = filled(0)
            for c in range(0, channels, LANES):
                centred = load(x, (first + i) * channels + c, channels - c, means[i]) - means[i]
                squares = squares + centred * centred
            gains[i] = np.float32(1) / np.sqrt(total(squares) * share + np.float32(epsilon))
        for i in range(count):
            for c in range(0, channels, LANES):
                at, left = (first + i) * channels + c, channels - c
                normed = (load(x, at, left, 0) - means[i]) * gains[i]
                store(out, at, left, normed * load(weight, c, left, 0) + load(bias, c, left, 0))


@across_threads
def lstm(threads: int, gates: np.ndarray, cell: np.ndarray, next_cell: np.ndarray, hidden: np.ndarray) -> None:
    """gates: (tokens, 4 * channels): forget, write, read and candidate."""
    tokens, channels = hidden.shape
    for thread in prange(threads):
        start, stop = stretch(tokens, thread, threads)
        for token in range(start, stop):
            for c in range(0, channels, LANES):
                at, gate, left = token * channels + c, 4 * token * channels + c, channels - c
                written = sigmoid(load(gates, gate + channels, left, 0)) * tanh(
                    load(gates, gate + 3 * channels, left, 0)
                )
                store(next_cell, at, left, sigmoid(load(gates, gate, left, 0)) * load(cell, at, left, 0) + written)
            for c in range(0, channels, LANES):
                at, gate, left = token * channels + c, 4 * token * channels + c, channels - c
                read = sigmoid(load(gates, gate + 2 * channels, left, 0))
                store(hidden, at, left, read * tanh(load(next_cell, at, left, 0)))


@across_threads
def logistic(threads: int, x: np.ndarray, out: np.ndarray) -> None:
    """Over flat arrays."""
    for thread in prange(threads):
        start, stop = stretch(len(out), thread, threads)
        for at in range(start, stop, LANES):
            store(out, at, stop - at, sigmoid(load(x, at, stop - at, 0)))


@across_threads
def attend(
    threads: int, source: np.ndarray, places: np.ndarray, width: int, scale: float, scratch: np.ndarray, out: np.ndarray
) -> None:
    """softmax(scale * q k) v, for every group of tokens and head.

    places: (groups and heads, 4, tokens): where each token's `width` values of q, k and v start in `source`, and
    where its result starts in `out`. scratch: (threads, `attention_scratch`), of finite values.
    """
    for thread in prange(threads):
        start, stop = stretch(len(places), thread, threads)
        _attend(source, places[start:stop], width, scale, scratch[thread], out)


@numba.njit(cache=True)
def rounded_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def attention_scratch(tokens: int, width: int) -> int:
    key_count, depth = rounded_up.py_func(tokens, LANES), rounded_up.py_func(width, LANES)
    return (2 * depth + _BLOCK) * key_count + _BLOCK * depth


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _attend(
    source: np.ndarray, places: np.ndarray, width: int, scale: float, scratch: np.ndarray, out: np.ndarray
) -> None:
    tokens = places.shape[2]
    key_count, depth = rounded_up(tokens, LANES), rounded_up(width, LANES)
    # Offsets into the scratch, where the transposed keys come first.
    values, scores, mixed = depth * key_count, 2 * depth * key_count, (2 * depth + _BLOCK) * key_count
    base, zeros = np.int64(scratch.ctypes.data), np.zeros(max(key_count, depth), np.float32)
    queries, score_rows = np.empty((1, _BLOCK), np.int64), np.empty((1, _BLOCK), np.int64)
    shares = np.empty(_BLOCK, np.float32)
    for i in range(_BLOCK):
        score_rows[0, i] = base + 4 * (scores + i * key_count)
    for place in places:
        for token in range(tokens):
            for c in range(width):
                scratch[np.uint64(c * key_count + token)] = source[np.uint64(place[1, token] + c)]
            for c in range(0, width, LANES):
                store(scratch, values + token * depth + c, LANES, load(source, place[2, token] + c, width - c, 0))
        for first in range(0, tokens, _BLOCK):
            count = min(_BLOCK, tokens - first)
            padded = rounded_up(count, ROWS)
            for i in range(padded):
                queries[0, i] = np.int64(source.ctypes.data) + 4 * place[0, first + min(i, count - 1)]
            multiply(
                queries, 0, padded, width, base, key_count, np.int64(zeros.ctypes.data), base + 4 * scores, key_count
            )
            for i in range(count):
                peak = filled(-np.inf)
                for c in range(0, tokens, LANES):
                    peak = larger(peak, load(scratch, scores + i * key_count + c, tokens - c, -np.inf))
                shares[i] = largest(peak)
            for i in range(count):
                sums = filled(0)
                for c in range(0, tokens, LANES):
                    at = scores + i * key_count + c
                    weight = exp((load(scratch, at, tokens - c, -np.inf) - shares[i]) * scale)
                    store(scratch, at, LANES, weight)
                    sums = sums + weight
                shares[i] = np.float32(1) / total(sums)
            multiply(
                score_rows,
                0,
                padded,
                tokens,
                base + 4 * values,
                depth,
                np.int64(zeros.ctypes.data),
                base + 4 * mixed,
                depth,
            )
            for i in range(count):
                for c in range(0, width, LANES):
                    store(
                        out,
                        place[3, first + i] + c,
                        width - c,
                        load(scratch, mixed + i * depth + c, LANES, 0) * shares[i],
                    )
    zeros[0] = 0  # keeps the array alive while only its address is in use
