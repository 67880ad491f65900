"""Plans which clips each step trains on.

The plan is a pure function of the seed and the rank, and reads no file. So a resumed run finds
its place by replaying it, and any number of loader processes give the same batches.
"""

from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from hsvt_deploy.training.data import IndexedSource
from hsvt_deploy.training.options import TrainOptions

_NOISE_START = 0.75
"""Noise is added after this share of the steps. Added from the start, it costs accuracy on clean data."""


class Excerpt(NamedTuple):
    recording: int
    start: int
    """The clip's first frame. Played backwards, the clip goes on to earlier frames."""
    anchor: int
    """The labelled frame at which the stream began. Crops are placed by its boxes."""
    view_seed: int
    """This fixes the augmentation, which stays the same along a stream."""
    backwards: bool = False


class Clip(NamedTuple):
    excerpts: tuple[Excerpt, ...]
    """Several excerpts are overlaid."""
    continues: bool
    """Whether it takes over the state left by the previous step's clip in the same place of the batch."""
    cropped: bool
    may_be_noisy: bool


class ClipSampler:
    """Half of each batch follows streams through time, and half is clips from random places."""

    def __init__(self, recordings: list[IndexedSource], options: TrainOptions, rank: int = 0, world: int = 1) -> None:
        self._recordings, self._options, self._rank = recordings, options, rank
        # Labelled frames are numbered through all recordings, and each process owns one range of numbers.
        self._offsets = np.cumsum([0, *(len(recording.labelled) for recording in recordings)])
        total = int(self._offsets[-1])
        self._owned = range(total * rank // world, total * (rank + 1) // world) or range(total)

    def batches(self) -> Iterator[list[Clip]]:
        options = self._options
        rng = np.random.default_rng([options.seed, self._rank])
        streams: list[Iterator[tuple[Excerpt, ...]]] = [iter(()) for _ in range(options.batch)]
        cropped_steps = round(options.crop_steps * options.steps)
        for step in range(options.steps):
            clips, may_be_noisy = [], step >= _NOISE_START * options.steps
            for slot in range(options.batch):
                # State has the shape of its frames, so no stream outlasts the crops.
                excerpts = None if step == cropped_steps else next(streams[slot], None)
                continues = excerpts is not None
                if excerpts is None:
                    length = options.stream_clips if slot < (options.batch + 1) // 2 else 1
                    layers = [self._stream(rng, length) for _ in range(1 + (rng.random() < options.overlay))]
                    streams[slot] = zip(*layers, strict=False)
                    excerpts = next(streams[slot])
                clips.append(Clip(excerpts, continues, step < cropped_steps, may_be_noisy))
            yield clips

    def _stream(self, rng: np.random.Generator, length: int) -> Iterator[Excerpt]:
        """Yield consecutive clips, the first ending on a random labelled frame, for as long as each has a label."""
        number = int(rng.integers(self._owned.start, self._owned.stop))
        index = int(np.searchsorted(self._offsets, number, side="right")) - 1
        offset, clip_frames = self._offsets[index], self._options.clip_frames
        recording = self._recordings[index]
        labelled = recording.labelled[: self._owned.stop - offset]
        anchor, view_seed = int(labelled[number - offset]), int(rng.integers(2**32))
        if self._options.reverse_time and rng.random() < 0.5 and anchor in recording.reversible:
            # Backwards, the window after a label ends on it, and windows are counted from the recording's last.
            last = recording.frames - 1
            starts = _clip_starts(last - (anchor + 1), last - (recording.reversible[::-1] + 1), clip_frames)
            excerpts = (Excerpt(index, last - start, anchor, view_seed, backwards=True) for start in starts)
        else:
            starts = _clip_starts(anchor, labelled, clip_frames)
            excerpts = (Excerpt(index, start, anchor, view_seed) for start in starts)
        yield from islice(excerpts, length)


def _clip_starts(anchor: int, labelled: np.ndarray, clip_frames: int) -> Iterator[int]:
    for start in count(max(anchor + 1 - clip_frames, 0), clip_frames):
        first, last = np.searchsorted(labelled, [start, start + clip_frames])
        if first == last:
            return
        yield start
