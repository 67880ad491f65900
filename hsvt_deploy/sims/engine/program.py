"""An ONNX graph as a fixed list of kernel calls on fixed buffers.

Each tensor is a NumPy view, so a transposition costs nothing and maps stay channels-last in
memory whatever order ONNX gives them. The weights are the file's own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hsvt_deploy.sims.engine import dense_kernels as kernels
from hsvt_deploy.sims.engine.graph import Graph, Operator, UnsupportedError
from hsvt_deploy.sims.engine.matrix_product import PANEL, ROWS
from hsvt_deploy.sims.engine.memory import Arena, aligned_copy, aligned_zeros
from hsvt_deploy.sims.engine.vectors import LANES

_SILU = ("Mul", "x", ("Sigmoid", "x"))
_LINEAR = ("Add", ("MatMul", "x", "weight"), "bias")
_RESIDUAL = ("Add", "x", ("Mul", "scale", "branch"))
_ATTENTION = ("MatMul", ("Softmax", ("MatMul", ("Mul", "q", "q_scale"), ("Mul", "k", "k_scale"))), "v")
_LSTM_HIDDEN = ("Mul", ("Sigmoid", "read"), ("Tanh", "next_cell"))
_LSTM_CELL = ("Add", ("Mul", ("Sigmoid", "forget"), "cell"), ("Mul", ("Sigmoid", "write"), ("Tanh", "candidate")))
_UFUNCS = {"Add": np.add, "Mul": np.multiply, "Exp": np.exp}
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Program:
    def __init__(self, graph: Graph, inputs: dict[str, np.ndarray], arena: Arena, threads: int) -> None:
        """`inputs` are the buffers that every run reads: float32, or uint8 for event counts."""
        self._graph, self._arena, self._threads = graph, arena, threads
        self._values = graph.constants | inputs
        self._calls: list[Callable[[], object]] = []
        self._held: list[np.ndarray] = []  # what kernels know only by address
        self._lasting = {graph.behind_views(name)[0] for name in graph.outputs} | graph.outputs.keys()
        arena.start_over()
        # Last first, so that a fused kernel is found before the tensors inside it are asked for alone.
        self.outputs = {name: self._value(name) for name in reversed(graph.outputs)}

    def run(self) -> None:
        for call in self._calls:
            call()

    def _value(self, name: str) -> np.ndarray:
        if name not in self._values:
            fusions = (self._attention, self._lstm, self._silu_convolution, self._linear, self._residual, self._plain)
            self._values[name] = next(value for build in fusions if (value := build(name)) is not None)
        return self._values[name]

    def _buffer(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return aligned_zeros(shape) if name in self._lasting else self._arena.take(shape)

    def _map_like(self, name: str, like: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A buffer whose axes lie in memory as those of `like` do."""
        order = (
            np.argsort([-stride for stride in like.strides], kind="stable")
            if like.ndim == len(shape)
            else np.arange(len(shape))
        )
        return self._buffer(name, tuple(shape[axis] for axis in order)).transpose(np.argsort(order))

    def _emit(self, kernel: Callable[..., None], *args: Any) -> None:
        self._calls.append(partial(kernel, self._threads, *args))

    def _contiguous(self, array: np.ndarray, name: str = "") -> np.ndarray:
        if array.flags.c_contiguous and array.dtype == np.float32:
            return array
        copy = self._buffer(name, array.shape)
        self._calls.append(partial(np.copyto, copy, array))
        return copy

    def _tokens(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """As (tokens, channels)."""
        array = self._value(name)
        _require(shape in (None, array.shape), f"{name}, which is broadcast")
        return self._contiguous(array).reshape(-1, array.shape[-1])

    def _per_channel(self, name: str, channels: int) -> np.ndarray:
        _require(self._graph.constant(name).shape == (channels,), f"{name}, which is not one value a channel")
        return aligned_copy(self._graph.constant(name))

    def _attention(self, name: str) -> np.ndarray | None:
        """The rearrangements before and after it are applied to indices, once, and never to the values."""
        graph = self._graph
        product, rearranged = graph.behind_views(name)
        if not (found := graph.match(product, _ATTENTION)):
            return None
        sources, views = zip(*(graph.behind_views(found[role]) for role in "qkv"), strict=True)
        softmax = graph.makers[graph.makers[product].inputs[0]]
        _require(len(set(sources)) == 1 and softmax.attributes.get("axis", -1) == -1, "an unusual attention")
        source = self._contiguous(self._value(sources[0]))
        q, k, v = (view(np.arange(source.size, dtype=np.int32).reshape(source.shape)) for view in views)
        k, scale = k.swapaxes(-1, -2), graph.constant(found["q_scale"]).item() * graph.constant(found["k_scale"]).item()
        order = rearranged(np.arange(q.size, dtype=np.int32).reshape(q.shape))
        _require(q.shape == k.shape == v.shape and order.size == q.size and scale > 0, "an unusual attention")
        targets = np.empty(q.size, np.int32)
        targets[order.ravel()] = np.arange(q.size, dtype=np.int32)
        *_, tokens, width = q.shape
        places = np.stack([each.reshape(-1, tokens, width) for each in (q, k, v, targets)], axis=1)
        _require(bool((np.diff(places) == 1).all()), "an attention whose heads are scattered")
        scratch = aligned_zeros((self._threads, kernels.attention_scratch(tokens, width)))
        out = aligned_zeros(order.shape) if product in self._lasting else self._arena.take(order.shape)
        self._emit(
            kernels.attend, source.reshape(-1), places[..., 0].astype(np.int64), width, scale, scratch, out.reshape(-1)
        )
        return out

    def _lstm(self, name: str) -> np.ndarray | None:
        found = self._graph.match(name, _LSTM_HIDDEN)
        if not found or not self._graph.match(found["next_cell"], _LSTM_CELL, found):
            return None
        split = self._graph.makers.get(found["read"])
        gates = tuple(found[gate] for gate in ("forget", "write", "read", "candidate"))
        shape = self._value(found["cell"]).shape
        if not split or (split.kind, split.outputs, len(split.inputs)) != ("Split", gates, 1):
            return None
        _require(split.attributes.get("axis", 0) % len(shape) == len(shape) - 1, "gates that are not channels")
        inputs = self._tokens(split.inputs[0], (*shape[:-1], 4 * shape[-1])), self._tokens(found["cell"])
        cell, hidden = self._buffer(found["next_cell"], shape), self._buffer(name, shape)
        self._emit(kernels.lstm, *inputs, cell.reshape(-1, shape[-1]), hidden.reshape(-1, shape[-1]))
        self._values[found["next_cell"]] = cell
        return hidden

    def _silu_convolution(self, name: str) -> np.ndarray | None:
        found = self._graph.match(name, _SILU)
        maker = self._graph.makers.get(found["x"]) if found else None
        return self._convolution(name, maker, silu=True) if maker and maker.kind == "Conv" else None

    def _linear(self, name: str) -> np.ndarray | None:
        if not (found := self._graph.match(name, _LINEAR)):
            return None
        x, weight = self._value(found["x"]), self._graph.constant(found["weight"])
        _require(weight.ndim == 2 and len(weight) == x.shape[-1], "a product of unusual shapes")
        tokens, bias = self._tokens(found["x"]), self._per_channel(found["bias"], weight.shape[1])
        rows = tokens.ctypes.data + tokens.strides[0] * np.arange(len(tokens))
        return self._product(name, tokens, rows[None], weight, bias, False).reshape(*x.shape[:-1], -1)

    def _residual(self, name: str) -> np.ndarray | None:
        found = self._graph.match(name, _RESIDUAL)
        if not found or found["scale"] not in self._graph.constants or self._graph.constant(found["scale"]).ndim != 1:
            return None
        shape = self._value(found["x"]).shape
        inputs = (
            self._tokens(found["x"]),
            self._per_channel(found["scale"], shape[-1]),
            self._tokens(found["branch"], shape),
        )
        out = self._buffer(name, shape)
        self._emit(kernels.add_scaled, *inputs, out.reshape(-1, shape[-1]))
        return out

    def _convolution(self, name: str, maker: Operator, silu: bool = False) -> np.ndarray:
        x, weight, attributes = self._value(maker.inputs[0]), self._graph.constant(maker.inputs[1]), maker.attributes
        usual = attributes.get("group", 1) == 1 and set(attributes.get("dilations", [1])) == {1}
        usual &= attributes.get("auto_pad", b"NOTSET") == b"NOTSET" and x.ndim == weight.ndim == 4
        _require(usual and x.shape[:2] == (1, weight.shape[1]), "an unusual convolution")
        outputs, _, *kernel = weight.shape
        bias = self._per_channel(maker.inputs[2], outputs) if len(maker.inputs) > 2 else aligned_zeros((outputs,))
        strides, pads = np.array(attributes.get("strides", [1, 1])), np.reshape(attributes.get("pads", [0] * 4), (2, 2))
        height, width = map(int, (x.shape[2:] + pads.sum(axis=0) - kernel) // strides + 1)
        if x.dtype == np.uint8 and x.flags.c_contiguous and not silu:
            out = self._buffer(name, (height, width, outputs))
            by_input = aligned_copy(weight.transpose(1, 2, 3, 0))
            self._emit(kernels.convolve_events, x[0], by_input, bias, np.array([strides, pads[0]]), out)
            return out[None].transpose(_TO_CHANNELS_FIRST)
        pixels = self._contiguous(x.transpose(_TO_CHANNELS_LAST))[0]
        self._held.append(zeros := aligned_zeros(pixels.shape[2:]))
        addresses = pixels.ctypes.data + pixels.strides[1] * np.arange(math.prod(pixels.shape[:2])).reshape(
            pixels.shape[:2]
        )
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(addresses, pads.T, constant_values=zeros.ctypes.data), kernel
        )
        rows = windows[:: strides[0], :: strides[1]].reshape(height * width, -1).T
        out = self._product(name, pixels, rows, weight.transpose(2, 3, 1, 0).reshape(-1, outputs), bias, silu)
        return out.reshape(1, height, width, outputs).transpose(_TO_CHANNELS_FIRST)

    def _product(
        self, name: str, x: np.ndarray, rows: np.ndarray, weight: np.ndarray, bias: np.ndarray, silu: bool
    ) -> np.ndarray:
        """(pixels, outputs), from (taps, pixels) addresses in `x` and a (taps * channels, outputs) matrix."""
        self._held.append(x)
        pixels, outputs = rows.shape[1], len(bias)
        rows = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -pixels % ROWS)), mode="edge"), np.int64)
        weight, bias = np.pad(weight, ((0, 0), (0, -outputs % LANES))), np.pad(bias, (0, -outputs % LANES))
        panels = np.concatenate([weight[:, start : start + PANEL].ravel() for start in range(0, len(bias), PANEL)])
        out = self._buffer(name, (rows.shape[1], len(bias)))
        self._emit(kernels.convolve, rows, x.shape[-1], aligned_copy(panels), aligned_copy(bias), out, silu)
        return out[:pixels, :outputs]

    def _plain(self, name: str) -> np.ndarray:
        """One operator by itself."""
        _require(name in self._graph.makers, f"{name}, which nothing makes")
        maker = self._graph.makers[name]
        x, attributes = self._value(maker.inputs[0]), maker.attributes
        if self._graph.is_view(name):
            view = self._graph.view(name, x)
            if np.may_share_memory(view, x):
                return view
            lasting = self._graph.behind_views(name)[0] if self._graph.behind_views(name)[0] in self._lasting else ""
            return self._graph.view(name, self._contiguous(x, lasting))
        if maker.kind == "Conv":
            return self._convolution(name, maker)
        if maker.kind == "LayerNormalization" and attributes.get("axis", -1) == -1 and len(maker.inputs) == 3:
            tokens, out = self._tokens(maker.inputs[0]), self._buffer(name, x.shape)
            weight, bias = (self._per_channel(each, x.shape[-1]) for each in maker.inputs[1:])
            self._emit(
                kernels.layer_norm, tokens, weight, bias, attributes.get("epsilon", 1e-5), out.reshape(tokens.shape)
            )
            return out
        if maker.kind == "Sigmoid":
            order = np.argsort([-stride for stride in x.strides], kind="stable")
            source, out = self._contiguous(x.transpose(order)), self._map_like(name, x, x.shape)
            self._emit(kernels.logistic, source.reshape(-1), out.transpose(order).reshape(-1))
            return out
        return self._in_numpy(name, maker, [self._value(each) if each else None for each in maker.inputs])

    def _in_numpy(self, name: str, maker: Operator, inputs: list[Any]) -> np.ndarray:
        """The operators that take too little time to be worth a kernel."""
        x, attributes = inputs[0], maker.attributes
        _require(
            all(each is None or each.dtype == np.float32 for each in inputs), f"{maker.kind} on other than float32"
        )
        if maker.kind in _UFUNCS:
            out = self._map_like(name, max(inputs, key=np.size), np.broadcast_shapes(*map(np.shape, inputs)))
            self._calls.append(partial(_UFUNCS[maker.kind], *inputs, out=out))
        elif maker.kind == "Clip":
            out = self._map_like(name, x, x.shape)
            self._calls.append(partial(np.clip, *[*inputs, None, None][:3], out=out))
        elif maker.kind == "Concat":
            out = self._map_like(name, x, np.concatenate(inputs, attributes["axis"]).shape)
            self._calls.append(partial(np.concatenate, inputs, attributes["axis"], out))
        elif maker.kind == "BatchNormalization" and x.ndim == 2 and not attributes.get("training_mode"):
            weight, bias, mean, variance = map(self._graph.constant, maker.inputs[1:])
            gain, out = (
                weight / np.sqrt(variance + np.float32(attributes.get("epsilon", 1e-5))),
                self._buffer(name, x.shape),
            )
            self._calls += [partial(np.multiply, x, gain, out=out), partial(np.add, out, bias - gain * mean, out=out)]
        elif _doubles_by_nearest(maker, inputs):
            _, channels, height, width = x.shape
            blocks = self._buffer(name, (height, 2, width, 2, channels))
            self._calls.append(partial(np.copyto, blocks, x[0].transpose(1, 2, 0)[:, None, :, None]))
            out = blocks.reshape(1, 2 * height, 2 * width, channels).transpose(_TO_CHANNELS_FIRST)
        elif _halves_by_mean(maker, x):
            out = self._map_like(name, x, (*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2))
            first, *others = (x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1))
            self._calls += [
                partial(np.add, out if number else first, other, out=out) for number, other in enumerate(others)
            ]
            self._calls.append(partial(np.multiply, out, np.float32(0.25), out=out))
        else:
            raise UnsupportedError(maker.kind)
        return out


def _doubles_by_nearest(maker: Operator, inputs: list[Any]) -> bool:
    modes = [maker.attributes.get(key) for key in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    nearest = maker.kind == "Resize" and modes == [b"nearest", b"asymmetric", b"floor"] and len(inputs) == 3
    return nearest and len(inputs[0]) == 1 and inputs[2].tolist() == [1, 1, 2, 2]


def _halves_by_mean(maker: Operator, x: np.ndarray) -> bool:
    window = [maker.attributes.get(key) for key in ("kernel_shape", "strides")]
    plain = not any(maker.attributes.get("pads", [])) and set(maker.attributes.get("dilations", [1])) == {1}
    return (
        maker.kind == "AveragePool" and window == [[2, 2], [2, 2]] and plain and not (x.shape[2] % 2 or x.shape[3] % 2)
    )


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)
