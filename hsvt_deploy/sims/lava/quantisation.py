"""A network in Loihi's integers.

Every node has a scale: the integer that stands for 1 at its input. `choose_scales` picks them and
`quantise` applies them. Weights are even, because Loihi spends their lowest bit on the sign.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hsvt_deploy.bundle.manifest import Scales
from hsvt_deploy.sims.lava.plan import IntegerConvolution, Lif, Plan, Step
from hsvt_deploy.sims.lava.unit_neurons import UnitNeurons, decay_in_4096ths
from hsvt_deploy.sims.native import NativeSimulator
from hsvt_deploy.sims.network import Link, Network, Node
from hsvt_deploy.sims.operations import Convolution, Neurons, Relay, Scale

# The widths in lava-nc's lif/models.py and dense/models.py.
MAX_WEIGHT = 254  # 8 bits with the sign
MAX_INPUT = 2**15 - 1
MAX_STATE = 2**23 - 1
MAX_THRESHOLD = 2**17 - 1
MAX_BIAS = 2**12 - 1  # 13 bits with the sign
STATE_SHIFT = 6  # input and threshold are shifted up by this, and so is our bias, by its 3-bit exponent
MAX_WEIGHT_SHIFT = 8

_MAX_GRADED_SPIKE = 2**11 - 1  # what enters synapses; more would need a longer shift than there is
_ASSUMED_RANGE = 64.0  # of graded values that nothing bounds; LayerNorm keeps ours far below it
_HEADROOM = 2.0  # over the largest value seen in calibration


@dataclass(frozen=True)
class IntegerNetwork:
    plan: Plan
    input_scale: float
    input_limit: int
    output_scale: np.ndarray
    output_bias: np.ndarray
    """The host adds the last synapses' bias, so that it need not be rounded."""
    clipped_parameters: int


class RangeMeter(NativeSimulator):
    """Runs a network in floating point and notes the largest value that enters each node."""

    def __init__(self, network: Network) -> None:
        self.ranges: dict[str, float] = {}
        super().__init__(_normal_form(network))

    def step(self, x: np.ndarray) -> np.ndarray:
        result = super().step(x)
        for name, node in self.network.nodes.items():
            terms = [self._outputs[link.source] for link in node.links] or [x]
            largest = max(float(np.abs(term).max()) for term in terms)
            self.ranges[name] = max(self.ranges.get(name, 0), largest)
        return result


def _normal_form(network: Network) -> Network:
    """The same function, with synapses of their own on every link into a sum or into neurons.

    Only weights can bring values of different scales to a common one.
    """
    uses = Counter(link.source for node in network.nodes.values() for link in node.links)
    nodes: dict[str, Node] = {}

    def add(name: str, operation: Convolution | Relay, link: Link, like: Node) -> Link:
        nodes[name] = Node(name, operation, (link,), like.shape, like.shape)
        return Link(name, delayed=False)

    for name, node in network.nodes.items():
        if isinstance(node.operation, Scale):
            with network.expressing(name, "lava-fixed"):
                node = replace(node, operation=_diagonal(node.operation.factor, node.shape[2]))
        links = []
        for number, link in enumerate(node.links):
            source = network.nodes[link.source]
            weighted = isinstance(source.operation, Convolution | Scale) and uses[link.source] == 1
            if isinstance(source.operation, Convolution | Scale) and not weighted:
                link = Link(f"{link.source}/shared", delayed=False)
            from_host = source is network.input and uses[link.source] == 1
            if not weighted and (len(node.links) > 1 or (node.has_state and not from_host)):
                link = add(f"{name}/link{number}", _diagonal(np.array(1), source.shape[2]), link, source)
            links.append(link)
        nodes[name] = replace(node, links=tuple(links))
        if isinstance(node.operation, Convolution) and uses[name] > 1:
            add(f"{name}/shared", Relay(), Link(name, delayed=False), node)
    return replace(network, nodes=nodes)


def _diagonal(factor: np.ndarray, channels: int) -> Convolution:
    if factor.ndim and (factor != factor[:1, :1]).any():
        raise ValueError("its factor differs between positions, which shared integer weights cannot hold")
    weight = np.eye(channels, dtype=np.float32) * (factor[0, 0] if factor.ndim else factor).astype(np.float32)
    return Convolution(weight[:, :, None, None], np.zeros(channels, np.float32))


def _synapses_into(node: Node, network: Network) -> list[tuple[str, Convolution]]:
    sources = (network.nodes[link.source] for link in node.links)
    return [(source.name, source.operation) for source in sources if isinstance(source.operation, Convolution)]


def _input_limit(node: Node, network: Network) -> int:
    """The largest integer that may enter `node`."""
    if isinstance(node.operation, Neurons):
        # The current sums its past inputs and wraps around when it overflows, so it must never get there.
        kept = 0.0 if node.operation.current_decay is None else float(node.operation.current_decay.max())
        return min(MAX_INPUT, int((MAX_STATE >> STATE_SHIFT) * (1 - kept)))
    return MAX_INPUT if node is network.output else _MAX_GRADED_SPIKE


def _unit_neurons(node: Node) -> UnitNeurons:
    assert isinstance(node.operation, Neurons)
    neurons = UnitNeurons.of(node.operation)
    if np.ndim(neurons.gain) or neurons.gain <= 0:
        raise ValueError("it needs one threshold and one positive resistance for all its neurons")
    return neurons


def _output_scale(node: Node, scales: Scales) -> float:
    """Of anything but synapses, which take the scale of the node that they feed."""
    if node.spikes:
        return 1.0
    if node.name not in scales:
        raise ValueError(f"its input comes round a loop from {node.name!r}, which does not spike")
    return scales[node.name][0] / (float(_unit_neurons(node).gain) if node.has_state else 1)


def choose_scales(network: Network, ranges: dict[str, float] | None = None) -> Scales:
    """The finest scales at which nothing overflows: over `ranges` from a `RangeMeter` or, without, by the weights.

    Synapses driven by spikes have an exact bound: all their inputs firing at once.
    """
    network, scales = _normal_form(network), Scales()
    bounds: dict[str, float] = {}  # on what enters each node
    binary: set[str] = set()  # the nodes that spikes enter
    for name, node in network.nodes.items():
        with network.expressing(name, "lava-fixed"):
            synapses = _synapses_into(node, network)
            source = network.nodes[node.links[0].source] if node.links else None
            if source and not synapses:  # one link, whose scale is already settled
                scales[name] = (_output_scale(source, scales),)
                bounds[name] = 1.0 if source.spikes else _ASSUMED_RANGE if source.has_state else bounds[source.name]
                if source.spikes or (source.name in binary and not source.has_state):
                    binary.add(name)
                continue
            reach = [_worst_sum(convolution, bounds[key], key in binary) for key, convolution in synapses]
            bounds[name] = len(reach) * max(reach, default=0) or _ASSUMED_RANGE
            if not all(key in binary for key, _ in synapses):
                bounds[name] = min(bounds[name], _ASSUMED_RANGE)
            if ranges and ranges.get(name):
                bounds[name] = _HEADROOM * ranges[name] * max(len(reach), 1)
            # The input takes its limits from neurons that it drives directly.
            driven = [other for other in network.nodes.values() if other.has_state and other.links[0].source == name]
            target = driven[0] if source is None and driven else node
            ceiling = _scale_ceiling(target, [convolution for _, convolution in synapses], bounds[name], network)
            scales[name] = _aligned(ceiling, [(c, scales[key][0]) for key, c in synapses], node is network.output)
    return scales


def _worst_sum(convolution: Convolution, input_bound: float, binary: bool) -> float:
    rows = convolution.weight.reshape(len(convolution.weight), -1)
    up, down = rows.clip(min=0).sum(axis=1), -rows.clip(max=0).sum(axis=1)
    return float((input_bound * (np.maximum(up, down) if binary else up + down) + np.abs(convolution.bias)).max())


def _scale_ceiling(node: Node, synapses: Iterable[Convolution], bound: float, network: Network) -> float:
    ceiling = _input_limit(node, network) / bound
    if not node.has_state:
        return ceiling
    neurons = _unit_neurons(node)
    bias = np.abs(neurons.bias / neurons.gain + sum(convolution.bias for convolution in synapses)).max()
    ceiling = min(ceiling, MAX_BIAS / max(float(bias), 1e-12))
    if neurons.spikes:
        # Half of what fits, so that the potential has room to pass the threshold.
        return min(ceiling, MAX_THRESHOLD / 2 * float(neurons.gain))
    # A leaky integrator's potential is sent on as a graded spike.
    return min(ceiling, MAX_INPUT / bound * max(1 - neurons.decay, 1 / 4096))


def _aligned(ceiling: float, synapses: list[tuple[Convolution, float]], per_channel: bool) -> tuple[float, ...]:
    """The largest scale up to `ceiling` at which the largest weight fills its bits."""
    if not synapses:
        return (ceiling,)
    largest = np.max([np.abs(c.weight).max(axis=(1, 2, 3)) / scale for c, scale in synapses], axis=0).astype(float)
    if not largest.any():
        return (ceiling,)
    # Neurons share one threshold and so one scale. The host reads the output, and can undo a scale for each channel.
    full = MAX_WEIGHT / (np.where(largest > 0, largest, largest.max()) if per_channel else largest.max(keepdims=True))
    shift = max(math.ceil(math.log2(full.min() / ceiling)), 0)
    return tuple(np.minimum(full / 2**shift, ceiling).tolist())


def quantise(network: Network, scales: Scales) -> IntegerNetwork:
    network = _normal_form(network)
    steps = {name: Step(Relay(), node.links, node.input_shape, node.shape) for name, node in network.nodes.items()}
    clipped, output_bias = 0, np.zeros(1)

    def whole(values: np.ndarray, limit: int, step: int = 1) -> np.ndarray:
        nonlocal clipped
        rounded = step * np.round(np.asarray(values, np.float64) / step)
        clipped += int(np.count_nonzero(np.abs(rounded) > limit))
        return rounded.clip(-limit, limit)

    for name, node in network.nodes.items():
        with network.expressing(name, "lava-fixed"):
            if len(scales.get(name, ())) not in (1, node.input_shape[2]):
                raise ValueError("the bundle has no scale for it")
            scale, synapses = np.array(scales[name]), _synapses_into(node, network)
            # A bias is a neuron's own, unless it must pass through the neuron's current first.
            lends_bias = node is network.output or (
                isinstance(node.operation, Neurons) and node.operation.current_decay is None
            )
            bias = sum((convolution.bias for _, convolution in synapses if lends_bias), np.zeros(1))
            for key, convolution in synapses:
                limit = _input_limit(node, network) // len(synapses)
                weight = convolution.weight * (scale / scales[key][0])[:, None, None, None]
                shift = _longest_shift(weight)
                own_bias = whole(convolution.bias * scale * (not lends_bias), limit)
                integers = replace(convolution, weight=whole(weight * 2**shift, MAX_WEIGHT, step=2), bias=own_bias)
                steps[key] = replace(steps[key], operation=IntegerConvolution(integers, shift, limit))
            if node is network.output:
                output_bias = bias
            elif node.has_state:
                neurons, unit = _unit_neurons(node), float(scale[0])
                lif = _integer_lif(neurons, unit, whole(unit * (bias + neurons.bias / neurons.gain), MAX_BIAS))
                steps[name] = replace(steps[name], operation=lif)
            elif not isinstance(node.operation, Convolution | Neurons):
                steps[name] = replace(steps[name], operation=node.operation)

    first = network.input
    driven = [node for node in network.nodes.values() if node.has_state and node.links[0].source == first.name]
    limit = _input_limit((driven or [first])[0], network)
    output_scale = np.array(scales[network.output.name])
    return IntegerNetwork(
        Plan(steps, fixed_point=True), scales[first.name][0], limit, output_scale, output_bias, clipped
    )


def _longest_shift(weight: np.ndarray) -> int:
    """How far the weights can be shifted up within their bits, for their sums to be shifted down again."""
    room = MAX_WEIGHT / max(float(np.abs(weight).max()), 1e-12)
    return int(np.clip(math.floor(math.log2(room) + 1e-4), 0, MAX_WEIGHT_SHIFT))


def _integer_lif(neurons: UnitNeurons, scale: float, bias: np.ndarray) -> Lif:
    one = scale / float(neurons.gain)  # the threshold, in units of the input
    if neurons.spikes and not 1 <= round(one) <= MAX_THRESHOLD:
        raise ValueError(f"its threshold would be {one:.0f}, outside the 1 to {MAX_THRESHOLD} that 17 bits hold")
    du, dv = decay_in_4096ths(neurons.current_decay), min(decay_in_4096ths(neurons.decay), 4095)
    most_in_a_step = (MAX_STATE if du < 4096 else MAX_INPUT << STATE_SHIFT) + (MAX_BIAS << STATE_SHIFT)
    return Lif(
        du=du - 1,  # Loihi adds one to this decay
        dv=dv,
        vth=round(one) if neurons.spikes else None,
        bias_mant=bias,
        bias_exp=STATE_SHIFT,
        v=np.round(neurons.initial * one * 2**STATE_SHIFT).clip(-MAX_STATE, MAX_STATE),
        can_saturate=most_in_a_step * 4096 > MAX_STATE * dv,
    )
