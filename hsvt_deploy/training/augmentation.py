"""Flips, zooms and crops histograms and their boxes alike, with one mapping of pixels, and adds sensor noise."""

from dataclasses import dataclass

import numpy as np

from hsvt_deploy.compilation import compiled
from hsvt_deploy.events.histogram import MAX_COUNT, Histogram
from hsvt_deploy.events.noise import NoiseLevel, SensorNoise
from hsvt_deploy.events.noise_filter import without_noise
from hsvt_deploy.spec import Size
from hsvt_deploy.training.options import TrainOptions
from hsvt_deploy.training.sampling import Clip

_AIMED_SHARE = 0.8  # This share of the crops is placed to show a label.
_MIN_VISIBLE_SHARE = 0.3
_MIN_SIDE = 2
_NOISY_SHARE = 0.3
_HOT_SHARE = 0.25


@dataclass(frozen=True)
class View:
    """canvas position = scale * source position + shift, for x and y. A negative scale mirrors."""

    scale: np.ndarray
    shift: np.ndarray
    canvas: Size
    dropped_share: float = 0.0

    @classmethod
    def random(cls, seed: int, source: Size, canvas: Size, targets: np.ndarray, options: TrainOptions) -> "View":
        """Draw a view. `targets` holds the (N, 4) corners of the boxes on which a crop may be placed."""
        rng = np.random.default_rng(seed)
        zoom = np.exp(rng.uniform(-np.log(options.zoom_out or options.zoom), np.log(options.zoom)))
        scale = zoom * options.stretch ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
        slack = canvas - scale * source
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        shift = rng.uniform(low, high)
        if len(targets) and rng.random() < _AIMED_SHARE:
            centre = targets[rng.integers(len(targets))].reshape(2, 2).mean(axis=0)
            aimed = (rng.uniform(0.1, 0.9, 2) * canvas - scale * centre).clip(low, high)
            shift = np.where(slack < 0, aimed, shift)
        shift = shift.round()
        if options.flip and rng.random() < 0.5:
            scale[0], shift[0] = -scale[0], canvas.width - shift[0]
        return cls(scale, shift, canvas, rng.uniform(0, options.drop_events))

    def paint(self, histogram: Histogram, canvas: np.ndarray, seed: int) -> None:
        """Add `histogram` to `canvas` (height, width, 20), each pixel taking its nearest source."""
        columns, rows = (
            np.floor((np.arange(side) + 0.5 - shift) / scale).astype(np.int64)
            for side, shift, scale in zip(self.canvas, self.shift, self.scale, strict=True)
        )
        _paint(histogram, rows, columns, canvas, self.dropped_share, seed)

    def map_boxes(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres and sizes (N, 4) of the boxes' visible parts, and a mask of those large enough."""
        moved = np.sort(corners.reshape(-1, 2, 2) * self.scale + self.shift, axis=1)
        shown = moved.clip(0, self.canvas)
        size, whole_size = shown[:, 1] - shown[:, 0], moved[:, 1] - moved[:, 0]
        visible = (size.min(axis=1) >= _MIN_SIDE) & (size.prod(axis=1) >= _MIN_VISIBLE_SHARE * whole_size.prod(axis=1))
        return np.concatenate([shown.mean(axis=1), size], axis=1), visible


def reversed_in_time(histogram: Histogram) -> Histogram:
    """Return a window as it would be if played backwards: the last bin comes first, and ON and OFF change places."""
    return np.ascontiguousarray(histogram[::-1])


def add_noise(canvas: np.ndarray, clip: Clip, window_us: int, options: TrainOptions) -> None:
    """Add a camera's noise to a clip (frames, height, width, 20). The camera stays the same along a stream."""
    if not clip.may_be_noisy:
        return
    excerpt = clip.excerpts[0]
    rng = np.random.default_rng([excerpt.view_seed, 1])
    # The powers make low levels likelier than high ones.
    background, hot = rng.random(2) ** (2, 3) * (rng.random(2) < (_NOISY_SHARE, _HOT_SHARE))
    level = NoiseLevel(background * options.noise_hz, hot * options.hot_pixels, on_share=rng.beta(5, 5))
    noise = SensorNoise(level, Size(canvas.shape[2], canvas.shape[1]), excerpt.view_seed)
    for frame, histogram in enumerate(canvas.transpose(0, 3, 1, 2), excerpt.start):
        noise.add_to_histogram(histogram, frame * window_us, (frame + 1) * window_us)
        if options.noise_filter and (background or hot):
            histogram[:] = without_noise(histogram)


@compiled()
def _paint(
    histogram: np.ndarray, rows: np.ndarray, columns: np.ndarray, canvas: np.ndarray, dropped_share: float, seed: int
) -> None:
    np.random.seed(seed)  # Numba's own generator; NumPy's is untouched
    channels, height, width = histogram.shape
    # Unsigned indices spare Numba's test for negative ones.
    shown = np.flatnonzero((columns >= 0) & (columns < width)).astype(np.uint32)
    sources, hits = columns[shown].astype(np.uint32), np.empty(len(shown) + 1, np.uint32)
    for y, row in enumerate(rows):
        if 0 <= row < height:
            for channel in range(channels):
                line, found = histogram[channel, row], np.uint32(0)
                for i, column in enumerate(sources):  # A branch on the count would often be mispredicted.
                    hits[found] = i
                    found += np.uint32(line[column] != 0)
                for hit in hits[:found]:
                    if not dropped_share or np.random.random() >= dropped_share:
                        x = shown[hit]
                        canvas[y, x, channel] = min(canvas[y, x, channel] + line[sources[hit]], MAX_COUNT)
