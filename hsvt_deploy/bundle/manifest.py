"""`manifest.json`: the files of a bundle and how they are wired.

Every tensor that crosses a file's border is float32 and channels-last, (1, height, width,
channels), except the histogram. An output feeds each later input of the same name.
"""

import math
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from hsvt_deploy.spec import DetectorSpec, Record

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

HISTOGRAM = "histogram"
"""The input: event counts, (1, 20, height, width)."""
PREDICTIONS = "predictions"
"""The output: (1, anchors, 5 + classes): centre, size, objectness and class probabilities."""
STATE_PREFIX = "state."
"""An input `state.X` is zero at the start of a recording, and then the last step's output `next_state.X`."""

_GRADED_BYTES = 2  # between host and chip; a spike is a bit


def next_state(state_name: str) -> str:
    return f"next_{state_name}"


def _inside_bundle(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name:
        raise ValueError(f"{name} lies outside the bundle")
    return name


FileName = Annotated[str, AfterValidator(_inside_bundle)]
Shape = tuple[int, int, int]
"""Height, width, channels."""
Scales = dict[str, tuple[PositiveFloat, ...]]
"""By NIR node, the integer that stands for 1 at its input: one for all channels, or one each."""


class Target(Record):
    """A square convolution, padded by half its kernel."""

    channels: PositiveInt
    kernel: PositiveInt = 1
    stride: PositiveInt = 1


class Stem(Target):
    """The convolution that takes the event counts."""

    input_shape: Shape
    """After padding."""

    @property
    def dense_macs(self) -> int:
        return math.prod(self.input_shape) * self.channels * self.kernel**2 // self.stride**2


class Layer(Record):
    """A layer with state in a circuit. `name` is its node in the NIR file."""

    name: str
    shape: Shape
    threshold: float | None
    """In the checkpoint's and the ONNX files' units. None for a filter, which does not spike."""
    decay: float
    """The share of its potential that is left after a step."""
    potential_scale: float
    """The NIR node's potential over the checkpoint's."""
    fan_in: int
    """The synapses into one neuron."""
    targets: tuple[Target, ...]
    """The synapses in the circuit that its spikes drive."""

    @property
    def synapses(self) -> int:
        """From its neurons to its targets, padding included."""
        return sum(self.neurons * target.channels * target.kernel**2 // target.stride**2 for target in self.targets)

    @property
    def neurons(self) -> int:
        return math.prod(self.shape)


class Circuit(Record):
    """A SpikingMLP or a spiking temporal cell, wherever it runs."""

    name: str
    input_shape: Shape
    output_shape: Shape
    layers: tuple[Layer, ...]
    recurrent: bool
    last_node: str
    """The NIR node that makes the output."""
    readout_fan_in: int
    """The synapses into one output value, or 0 if the output is spikes."""
    dense_macs: int
    """A frame's work on dense hardware, where spikes that share a weight are added up first."""
    graded_macs: int
    """The part of it whose input is not spikes, and so is multiplied on any hardware."""

    @property
    def forgets(self) -> bool:
        """Whether nothing of one step reaches the next."""
        return not self.recurrent and not any(layer.decay for layer in self.layers)

    @property
    def pointwise(self) -> bool:
        """Whether each position computes on its own."""
        return all(target.kernel == target.stride == 1 for layer in self.layers for target in layer.targets)

    @property
    def neurons(self) -> int:
        """With the non-spiking ones that a chip needs to sum a graded output."""
        return sum(layer.neurons for layer in self.layers) + bool(self.readout_fan_in) * math.prod(self.output_shape)

    @property
    def synapses(self) -> int:
        return self.graded_macs + sum(layer.synapses for layer in self.layers)

    @property
    def input_bytes(self) -> int:
        return _GRADED_BYTES * math.prod(self.input_shape)

    @property
    def output_bytes(self) -> int:
        outputs = math.prod(self.output_shape)
        return _GRADED_BYTES * outputs if self.readout_fan_in else math.ceil(outputs / 8)

    @property
    def spiking_neurons(self) -> int:
        return sum(layer.neurons for layer in self.layers if layer.threshold is not None)

    @property
    def input(self) -> str:
        return f"{self.name}.input"

    @property
    def output(self) -> str:
        return f"{self.name}.output"

    def state_name(self, layer: Layer) -> str:
        """In ONNX, a layer's state is its potential before the reset: above threshold where it just fired."""
        return f"{STATE_PREFIX}{self.name}.{layer.name}"


class AnnPartition(Record):
    kind: Literal["ann"] = "ann"
    name: str
    file: FileName | None
    """None in a bundle without ONNX."""
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    macs: dict[str, int]
    """A frame's dense work, by part of the network."""


class SnnPartition(Record):
    """The circuit of the same name, as a NIR graph. NIR orders arrays (channels, height, width)."""

    kind: Literal["snn"] = "snn"
    name: str
    file: FileName | None
    """None in a bundle without NIR."""
    input: str
    output: str
    scales: Scales
    netx_file: FileName | None = None
    netx_lacks: tuple[str, ...] = ()
    """What lava-dl's netx would need to express the partition, if that export was asked for."""


class Placement(Record):
    """Which circuits were given to a number of chips. All others run inside the ANN partitions."""

    chip: str
    chips: int
    cores_available: int
    cores: dict[str, int]
    """An estimate for every circuit, placed or not."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    written_by: str
    spec: DetectorSpec
    architecture: dict[str, Any]
    """The checkpoint's config, for people. Nothing that runs the bundle depends on it."""
    checkpoint: FileName
    whole_model: FileName | None
    lacks: tuple[Literal["onnx", "nir"], ...]
    precision: Literal["fp32", "fp16"]
    """Of the dense layers inside the ONNX files."""
    stem: Stem
    partitions: tuple[Annotated[AnnPartition | SnnPartition, Field(discriminator="kind")], ...]
    """In the order in which they run."""
    circuits: tuple[Circuit, ...]
    calibration_frames: int = 0
    """How many frames of data chose the scales. With none, they follow from the weights."""
    placement: Placement | None = None

    @property
    def ann_partitions(self) -> list[AnnPartition]:
        return [partition for partition in self.partitions if isinstance(partition, AnnPartition)]

    @property
    def snn_partitions(self) -> list[SnnPartition]:
        return [partition for partition in self.partitions if isinstance(partition, SnnPartition)]

    @property
    def dense_macs(self) -> int:
        """A frame's work when every synapse is computed."""
        spiking = sum(self.circuit(partition.name).dense_macs for partition in self.snn_partitions)
        return spiking + sum(sum(partition.macs.values()) for partition in self.ann_partitions)

    def circuit(self, name: str) -> Circuit:
        return next(circuit for circuit in self.circuits if circuit.name == name)

    def files(self) -> list[str]:
        names = [self.checkpoint, self.whole_model, *(partition.file for partition in self.partitions)]
        names += [partition.netx_file for partition in self.snn_partitions]
        return [name for name in names if name is not None]
