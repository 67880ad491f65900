"""One ONNX file in ONNX Runtime, with the state that it carries from step to step."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import psutil

from hsvt_deploy.bundle.manifest import STATE_PREFIX, next_state
from hsvt_deploy.errors import InputError, reading

Tensors = dict[str, np.ndarray]


def thread_count() -> int:
    """The physical cores that this process may use, or OMP_NUM_THREADS, which torch obeys too."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if stated.isdigit() and int(stated):
        return int(stated)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, allowed or 1)


class OnnxSession:
    def __init__(self, path: Path, model: bytes | None = None) -> None:
        """`model` stands in for the file's content, for a graph that was changed after reading."""
        self.path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        options.log_severity_level = 4  # its errors arrive as exceptions
        # Idle threads spin, and would starve whichever session or simulator runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with reading(path, "ONNX model"):
            self._session = onnxruntime.InferenceSession(model or path, options, providers=["CPUExecutionProvider"])
        shapes = {port.name: tuple(port.shape) for port in self._session.get_inputs()}
        self.inputs = {name: shape for name, shape in shapes.items() if not name.startswith(STATE_PREFIX)}
        self.outputs = {port.name: tuple(port.shape) for port in self._session.get_outputs()}
        self._state_shapes = {name: shape for name, shape in shapes.items() if name not in self.inputs}
        for name, shape in self._state_shapes.items():
            if self.outputs.get(next_state(name)) != shape:
                raise InputError(f"{path}: the input {name} has no output {next_state(name)} of its shape")
        self.reset()

    def reset(self) -> None:
        self.state: Tensors = {name: np.zeros(shape, np.float32) for name, shape in self._state_shapes.items()}

    def step(self, tensors: Tensors) -> Tensors:
        """Run on the inputs among `tensors`, advance the state, and return the other outputs."""
        feed = {name: tensors[name] for name in self.inputs} | self.state
        results = dict(zip(self.outputs, self._session.run(None, feed), strict=True))
        self.state = {name: results.pop(next_state(name)) for name in self.state}
        return results


def check_shapes(path: Path, found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]]) -> None:
    for name, shape in found.items():
        if expected.get(name) != shape:
            raise InputError(
                f"{path}: does not fit the bundle; its {name} has the shape {shape}, "
                f"where the rest has {expected.get(name, 'no such tensor')}"
            )
