"""Compares a bundle's files with its model directly, because no data exercises every weight.

NIR and netx files are compared parameter by parameter. An ONNX graph has no fixed form, so each of its weight tensors
must be one of the model's, and it must compute the model's values on random inputs from a random state.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from hsvt_deploy.analysis.findings import Finding, FrameRef
from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.bundle.folder import Bundle
from hsvt_deploy.bundle.manifest import MANIFEST_FILE
from hsvt_deploy.bundle.onnx_layers import (
    LARGEST_INT8_WEIGHT,
    OnnxLayer,
    can_hold,
    in_channel_blocks,
    read_onnx_layers,
    with_unrounded_activations,
)
from hsvt_deploy.cosimulation.isolation import WHOLE_MODEL, Isolation, OnnxIsolation
from hsvt_deploy.cosimulation.reference import ReferenceRun
from hsvt_deploy.errors import InputError
from hsvt_deploy.runtime.runs import SessionMaker
from hsvt_deploy.runtime.session import Session, Shapes, Tensors, check_shapes
from hsvt_deploy.sims.integer.quantisation import quantise
from hsvt_deploy.sims.lava.netx_file import netx_differences
from hsvt_deploy.sims.network import Network, Node, read_networks
from hsvt_deploy.tracing.operators import weight_forms
from hsvt_deploy.tracing.step_graph import StepGraph

_PROBE_FRAMES = 2  # The second shows whether the first passed its state on.
_PROBE_MEAN_COUNT = 0.3
_COARSER = ("fp32", "fp16", "int8")
_RELATIVE_ERROR = {np.dtype(np.float16): 1e-3}  # For other types it is 1e-5: a few roundings in float32.


@dataclass(frozen=True)
class BundleFiles:
    """What is read from a bundle's files, for comparing and for counting."""

    networks: dict[str, Network]
    """The graph of each SNN partition. There is none if the bundle lacks its NIR files."""
    onnx_layers: dict[str | None, list[OnnxLayer]]
    """The layers of each ONNX file. The whole model's are in one section for each partition."""

    @classmethod
    def read(cls, bundle: Bundle, reference: ReferenceRun) -> Self:
        """Refuses files that were not made for this model at all."""
        manifest = bundle.manifest
        networks = {} if "nir" in manifest.lacks else read_networks(bundle)
        for name, network in networks.items():
            _check_layers(network, reference.circuits[name].network)
        layers: dict[str | None, list[OnnxLayer]] = {}
        if "onnx" not in manifest.lacks:
            borders = {name for each in manifest.snn_partitions for name in (each.input, each.output)}
            layers[manifest.whole_model] = read_onnx_layers(bundle.path(manifest.whole_model), borders)
            layers |= {each.file: read_onnx_layers(bundle.path(each.file)) for each in manifest.ann_partitions}
            precision = max(
                ("fp32", *(layer.precision for own in layers.values() for layer in own)), key=_COARSER.index
            )
            if precision != manifest.precision:
                stated = f"states the precision {manifest.precision}, but the ONNX files are {precision}"
                raise InputError(f"{bundle.path(MANIFEST_FILE)}: {stated}")
        return cls(networks, layers)


@dataclass(frozen=True)
class FileFindings:
    whole_model: list[Finding]
    partitions: list[Finding]
    netx: list[Finding]

    def all(self) -> list[Finding]:
        return [*self.whole_model, *self.partitions, *self.netx]


class _UnroundedSessionMaker(SessionMaker):
    """Random inputs lie outside the ranges for which int8 was calibrated, so only real frames can judge those."""

    def open(self, path: Path, buffers: Tensors | None = None, model: bytes | None = None) -> Session:
        return super().open(path, buffers, with_unrounded_activations(model or path.read_bytes()))


def compare_files(bundle: Bundle, files: BundleFiles, reference: ReferenceRun) -> FileFindings:
    manifest, found = bundle.manifest, FileFindings([], [], [])
    if "onnx" not in manifest.lacks:
        tolerance = Tolerance().for_random_inputs(manifest.precision)
        weights = list(_model_weights(reference.traced.step))
        maker = _UnroundedSessionMaker() if manifest.precision == "int8" else SessionMaker()
        for whole, findings in ((True, found.whole_model), (False, found.partitions)):
            probed = probe(reference, OnnxIsolation(bundle, whole, reference, tolerance, maker))
            named = {WHOLE_MODEL: manifest.whole_model} if whole else {p.name: p.file for p in manifest.ann_partitions}
            changed = {name: _changed_weights(files.onnx_layers[file], weights) for name, file in named.items()}
            findings += with_file_findings(probed, _findings_of(changed))
    changed = {name: changed_parameters(own, reference.circuits[name].network) for name, own in files.networks.items()}
    found.partitions.extend(_findings_of(changed))
    for partition in manifest.snn_partitions:
        if partition.netx_file:
            network = files.networks.get(partition.name, reference.circuits[partition.name].network)
            integers = quantise(network, partition.scales)
            if datasets := netx_differences(bundle.path(partition.netx_file), integers):
                what = f"{partition.netx_file} is not the quantised circuit"
                found.netx.append(
                    Finding(partition=partition.name, layer=datasets[0], what=what, changed_parameters=datasets)
                )
    return found


def with_file_findings(observed: Iterable[Finding], in_files: Iterable[Finding]) -> list[Finding]:
    """Return one finding for each partition: what was observed, if anything, with the parameters that differ."""
    findings: dict[str, Finding] = {}
    for finding in observed:
        findings.setdefault(finding.partition, finding)
    for finding in in_files:
        first = findings.get(finding.partition, finding)
        findings[finding.partition] = first.model_copy(update={"changed_parameters": finding.changed_parameters})
    return list(findings.values())


def random_inputs(reference: ReferenceRun, steps: int) -> Iterator[np.ndarray]:
    rng, shape = np.random.default_rng(1), reference.manifest.input_shape
    for _ in range(steps):
        is_detector = reference.manifest.spec is not None
        yield (
            rng.poisson(_PROBE_MEAN_COUNT, shape).astype(np.uint8) if is_detector else 2 * rng.random(shape, np.float32)
        )


def probe(reference: ReferenceRun, isolation: Isolation) -> list[Finding]:
    """Step on dense random inputs, from a random state in which many neurons are near their thresholds."""
    rng = np.random.default_rng(0)
    state = {name: 3 * rng.random(shape, np.float32) - 1 for name, shape in reference.state_shapes.items()}
    for circuit in reference.circuits.values():
        for layer, thresholds in circuit.thresholds.items():
            potential = state[circuit.ports.state_name(layer)]
            potential *= np.abs(thresholds).mean()
            if not circuit.layers[layer].neuron.delays_reset:  # Such a neuron stores its potential after the reset.
                np.minimum(potential, thresholds.min(), out=potential)
    reference.load_state(state)
    first, *inputs = random_inputs(reference, 1 + _PROBE_FRAMES)
    # One step makes each neuron's potential, current and spikes agree with each other.
    state = reference.traced_step(first).state
    if not all(np.isfinite(each).all() for each in state.values()):  # The model is not defined on such a state.
        reference.load_state(state := {name: np.zeros_like(each) for name, each in state.items()})
    isolation.load_state(state)
    del state
    for frame, x in enumerate(inputs):
        isolation.step(reference.traced_step(x), FrameRef(recording="a random input", frame=frame, t_us=0))
    reference.reset()
    # In so few frames one flip that rounding explains can exceed any share, so only single flips are judged.
    return isolation.findings()


def changed_parameters(found: Network, expected: Network) -> list[str]:
    """List what differs as `NODE.PARAMETER`, or as `NODE` if that node is missing, added or of another kind."""
    changed = []
    for name in dict.fromkeys([*expected.nodes, *found.nodes]):
        own, other = found.nodes.get(name), expected.nodes.get(name)
        if own is None or other is None or type(own.operation) is not type(other.operation):
            changed.append(name)
        else:
            changed += [f"{name}.{parameter}" for parameter in _changed_fields(own, other)]
    return changed + ["metadata.dt"] * _differs(found.dt, expected.dt)


def _changed_fields(found: Node, expected: Node) -> list[str]:
    names = (field.name for field in fields(expected.operation))
    changed = [name for name in names if _differs(getattr(found.operation, name), getattr(expected.operation, name))]
    if {"decay", "gain"} <= set(changed):
        changed.remove("gain")  # Both follow from the time constant.
    return changed + ["inputs"] * (sorted(found.links) != sorted(expected.links))


def _differs(found: Any, expected: Any) -> bool:
    if found is None or expected is None:
        return found is not expected
    if np.ndim(expected) and np.shape(found) != np.shape(expected):
        return True
    return not _matching(np.asarray(found), np.asarray(expected)).all()


def _matching(found: np.ndarray, expected: np.ndarray, step: np.ndarray | None = None) -> np.ndarray:
    """`step` is the distance between the values that int8 weights can have."""
    if step is not None:
        return np.abs(found - expected) <= 0.501 * np.minimum(step, np.abs(expected).max() / LARGEST_INT8_WEIGHT)
    error = _RELATIVE_ERROR.get(found.dtype, 1e-5)
    # The absolute term allows for cancellation where a BatchNorm is folded, and for float16's smallest numbers.
    return np.isclose(found.astype(np.float64), expected, error, max(1e-6 * np.abs(expected).max(), 1e-4 * error))


def _findings_of(changed: Mapping[str, list[str]]) -> list[Finding]:
    what = "its parameters are not the model's"
    return [
        Finding(partition=partition, layer=names[0].rsplit(".", 1)[0], what=what, changed_parameters=tuple(names))
        for partition, names in changed.items()
        if names
    ]


def _model_weights(step: StepGraph) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each layer's weights in every form that ONNX may hold: plain or folded, transposed, or in blocks."""
    for name, weight in weight_forms(step):
        form = weight.detach().cpu().numpy()
        yield from ((name, each) for each in ([form, form.T] if form.ndim == 2 else [form]))
        if len(blocks := in_channel_blocks(form)) > 1:
            yield from ((name, each) for each in blocks)


def _like(found: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return the columns of `own` that are nearest to those of `found`. The random inputs check their order."""
    if own.shape == found.shape:
        return own
    direction = np.random.default_rng(0).normal(size=len(own))
    return own[:, np.abs((direction @ found)[:, None] - direction @ own).argmin(axis=1)]


def _changed_weights(layers: list[OnnxLayer], weights: list[tuple[str, np.ndarray]]) -> list[str]:
    """Name each by the layer that has most of its values or, if none has half of them, as the file does."""
    changed = []
    for layer in layers:
        if (found := layer.weight) is not None and found.ndim > 1:
            candidates = [(name, _like(found, own)) for name, own in weights if can_hold(own.shape, found.shape)]
            step = layer.weight_step
            # A look at the first row spares most of the full comparisons.
            likely = (own for _, own in candidates if step is not None or _matching(found[0], own[0]).all())
            if not any(_matching(found, own, step).all() for own in likely):
                shares = [(_matching(found, own, step).mean(), name) for name, own in candidates]
                stored_name = layer.sources[1].removeprefix("model.").partition("/")[0]  # A block's name has a slash.
                changed.append(max([*shares, (0.5, stored_name)])[1])
    return changed


def _check_layers(found: Network, expected: Network) -> None:
    def shapes(network: Network) -> Shapes:
        layers = {
            f"{'neurons' if each.spikes else 'filter'} {each.name}": each.shape for each in network.stateful_nodes
        }
        return {"input": network.input.shape, "output": network.output.shape, **layers}

    check_shapes(found.path, shapes(found), shapes(expected))
    for name in sorted(shapes(expected).keys() - shapes(found).keys()):
        raise InputError(f"{found.path}: does not fit the bundle; it has no {name}")
