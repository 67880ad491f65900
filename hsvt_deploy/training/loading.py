"""Builds each step's tensors from the clips that the sampler planned."""

import os
import shutil
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from hsvt_deploy.errors import InputError, describe
from hsvt_deploy.events.histogram import Histogram
from hsvt_deploy.events.labels.boxes import boxes_at, corners
from hsvt_deploy.events.layouts.source import FrameSequence
from hsvt_deploy.model.config import STRIDE
from hsvt_deploy.spec import HISTOGRAM_CHANNELS, Size
from hsvt_deploy.training.augmentation import View, add_noise, reversed_in_time
from hsvt_deploy.training.cluster import Cluster
from hsvt_deploy.training.data import TrainingData
from hsvt_deploy.training.label_selection import trainable
from hsvt_deploy.training.options import TrainOptions
from hsvt_deploy.training.packed_counts import PackedCounts
from hsvt_deploy.training.sampling import Clip, ClipSampler, Excerpt

_OPEN_RECORDINGS = 32
_MAX_DEFAULT_WORKERS = 16
_BATCHES_AHEAD = 2  # for each worker
_PACKED_SHARE = 0.25  # A packed batch has at most this share of its bytes, up to three times as busy as GEN1's streets.
_GPU_LABEL_MULTIPLE = 32  # Each shape of a batch needs a CUDA graph of its own.
_ALONE = Cluster(torch.device("cpu"))


class Batch(NamedTuple):
    histograms: Tensor
    """uint8 (clip frames * clips, 20, height, width), ordered by step."""
    continues: Tensor
    """bool (clips,): which clips keep the state that the last batch left."""
    labelled: Tensor
    """The indices of the frames that have labels."""
    labels: Tensor
    """(labelled frames, most labels in a frame, 5): centre, size and class id, padded with zeros."""
    clean_histograms: Tensor
    """`histograms` without the added noise, for a teacher. It is empty in a run without one."""


class BatchBuilder(Dataset[Batch]):
    def __init__(self, data: TrainingData, options: TrainOptions, label_multiple: int = 1) -> None:
        """The labels of a frame are padded to a multiple of `label_multiple` rows."""
        self._recordings, self._spec, self._options = data.train, data.spec, options
        self._label_multiple = label_multiple
        # With split attention the model would pad a crop to whole attention windows, so the crop grows instead.
        self._crop = options.crop
        if options.attention_split > 1:
            self._crop, _ = options.crop_layout(options.crop, data.spec.input_size)

    @cached_property
    def _open_recording(self) -> Any:
        """This cache of open recordings is made on first use, in the process that loads."""
        return lru_cache(_OPEN_RECORDINGS)(lambda index: self._recordings[index].source.open(self._spec))

    def __getitem__(self, clips: list[Clip]) -> Batch:
        whole, frames = self._spec.input_size, self._options.clip_frames
        size = Size(*map(min, whole, self._crop)) if clips[0].cropped else whole
        if max(size) <= STRIDE:  # The last map would have one position, and BatchNorm may get only one frame of it.
            size = Size(2 * STRIDE, size.height)
        canvas = np.zeros((frames, len(clips), size.height, size.width, HISTOGRAM_CHANNELS), np.uint8)
        labels: dict[int, np.ndarray] = {}
        for slot, clip in enumerate(clips):
            first, *others = (self._add(excerpt, canvas[:, slot], size) for excerpt in clip.excerpts)
            for step, rows in first.items():
                # An overlaid frame counts only if the objects of every layer are known.
                if all(step in other for other in others):
                    labels[step * len(clips) + slot] = np.concatenate([rows, *(other[step] for other in others)])
        most = max([1, *map(len, labels.values())])
        padded = np.zeros((len(labels), -(-most // self._label_multiple) * self._label_multiple, 5), np.float32)
        for target, rows in zip(padded, labels.values(), strict=True):
            target[: len(rows)] = rows
        clean = canvas[: frames if self._options.teacher or self._options.teacher_steps else 0].copy()
        for slot, clip in enumerate(clips):
            add_noise(canvas[:, slot], clip, self._spec.window_us, self._options)
        histograms, clean_histograms = (torch.from_numpy(x).flatten(0, 1).permute(0, 3, 1, 2) for x in (canvas, clean))
        return Batch(
            histograms=histograms,
            continues=torch.tensor([clip.continues for clip in clips]),
            labelled=torch.tensor(list(labels), dtype=torch.int64),
            labels=torch.from_numpy(padded),
            clean_histograms=clean_histograms,
        )

    def _add(self, excerpt: Excerpt, canvas: np.ndarray, size: Size) -> dict[int, np.ndarray]:
        """Paint an excerpt onto `canvas`, and return the labels of its labelled steps."""
        sequence = self._open_recording(excerpt.recording)
        targets, _ = self._labels(sequence, excerpt.anchor)
        view = View.random(excerpt.view_seed, self._spec.input_size, size, targets, self._options)
        labels = {}
        for step, (histogram, frame, is_labelled) in enumerate(self._windows(excerpt, len(canvas))):
            view.paint(histogram, canvas[step], (excerpt.view_seed + frame) % 2**32)
            if is_labelled:
                boxes, class_ids = self._labels(sequence, frame)
                boxes, visible = view.map_boxes(boxes)
                labels[step] = np.column_stack([boxes, class_ids])[visible]
        return labels

    def _windows(self, excerpt: Excerpt, count: int) -> Iterator[tuple[Histogram, int, bool]]:
        """Yield each window as it is played, the frame on whose time it ends, and whether that frame is labelled."""
        recording, sequence = self._recordings[excerpt.recording], self._open_recording(excerpt.recording)
        if not excerpt.backwards:
            for frame, histogram in enumerate(sequence.histograms(excerpt.start, excerpt.start + count), excerpt.start):
                yield histogram, frame, frame in recording.labelled
            return
        first = max(excerpt.start + 1 - count, 0)
        for frame, histogram in reversed(list(enumerate(sequence.histograms(first, excerpt.start + 1), first - 1))):
            yield reversed_in_time(histogram), frame, frame in recording.reversible

    def _labels(self, sequence: FrameSequence, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a frame's boxes as corners in the network's pixels, and their class ids."""
        assert sequence.labels is not None
        boxes = trainable(boxes_at(sequence.labels, int(sequence.ends_us[frame])), self._spec, self._options)
        return corners(boxes) / self._spec.downsample, boxes["class_id"]


class _BatchPacker(Dataset[list[Tensor | PackedCounts] | InputError]):
    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder

    def __getitem__(self, clips: list[Clip]) -> list[Tensor | PackedCounts] | InputError:
        """Return the batch's fields, or an error: DataLoader would add a traceback to one that is raised."""
        try:
            fields = [PackedCounts.of(field) if field.ndim == 4 else field for field in self._builder[clips]]
        except InputError as error:
            return error
        try:
            # Left to the worker's queue, a failure here would lose the batch, and training would wait for it for ever.
            if get_worker_info():
                tree_map_only(Tensor, Tensor.share_memory_, fields)
        except RuntimeError as error:
            return InputError(f"option workers: a batch does not fit in shared memory ({describe(error)}); lower it")
        return fields


def worker_count(data: TrainingData, options: TrainOptions, cluster: Cluster) -> int:
    """By default a GPU gets its share of the spare cores, as far as their batches fit in shared memory."""
    # Only Linux forks its workers. Elsewhere, each would run the user's script again.
    if options.workers is not None or cluster.device.type == "cpu" or sys.platform != "linux":
        return options.workers or 0
    trainers, size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), data.spec.input_size
    batch_bytes = options.batch * options.clip_frames * HISTOGRAM_CHANNELS * size.width * size.height
    fitting = int(shutil.disk_usage("/dev/shm").free / (trainers * _BATCHES_AHEAD * _PACKED_SHARE * batch_bytes))
    return max(min(len(os.sched_getaffinity(0)) // trainers - 1, fitting, _MAX_DEFAULT_WORKERS), 0)


def load_batches(
    data: TrainingData, options: TrainOptions, first_step: int = 0, cluster: Cluster = _ALONE
) -> Iterator[Batch]:
    """Yield the batches from `first_step` on. Their histograms are on the cluster's device."""
    plan = islice(ClipSampler(data.train, options, cluster.rank, cluster.world).batches(), first_step, None)
    on_gpu = cluster.device.type != "cpu"
    builder = BatchBuilder(data, options, _GPU_LABEL_MULTIPLE if on_gpu else 1)
    workers = worker_count(data, options, cluster)
    if not (workers or on_gpu):
        yield from map(builder.__getitem__, plan)
        return
    ahead = _BATCHES_AHEAD if workers else None
    for fields in DataLoader(
        _BatchPacker(builder), None, sampler=plan, num_workers=workers, pin_memory=on_gpu, prefetch_factor=ahead
    ):
        if isinstance(fields, InputError):
            raise fields
        yield Batch(*(field.unpacked(cluster.device) if isinstance(field, PackedCounts) else field for field in fields))
