import numpy as np
import pytest
from scipy import ndimage, stats

import hsvt_deploy
from hsvt_deploy.detection.fitting import SensorFit
from hsvt_deploy.events.histogram import stacked_histogram
from hsvt_deploy.events.layouts.source import EventFrames
from hsvt_deploy.events.noise import NoiseLevel, SensorNoise
from hsvt_deploy.events.noise_filter import TOLERATED_EVENTS, background_rate, least_support, without_noise
from hsvt_deploy.spec import DetectorSpec, Size
from hsvt_deploy.training.data import index_dataset
from hsvt_deploy.training.loading import load_batches
from hsvt_deploy.training.options import TrainOptions

WINDOW_US = 100_000
PLAIN = DetectorSpec(sensor="128x96", window_us=WINDOW_US, classes=("a",))
FILTERED = PLAIN.model_copy(update={"noise_filter": True})


def noise(level, size=Size(200, 150), seed=0):  # noqa: B008
    histogram = np.zeros((20, size.height, size.width), np.uint8)
    SensorNoise(level, size, seed).add_to_histogram(histogram, 0, WINDOW_US)
    return histogram


@pytest.mark.parametrize("rate", [0, 0.002, 0.003, 0.02, 0.05, 0.25, 1, 5.5])
def test_the_support_is_the_least_at_which_scipys_poisson_tail_is_tolerable(rate):
    passing = rate * stats.poisson.sf(np.arange(1, 200) - 2, 9 * rate)
    assert least_support(rate) == 1 + np.argmax(passing <= TOLERATED_EVENTS)


def test_a_busy_scene_without_background_passes_unchanged_with_its_lone_events():
    histogram = noise(NoiseLevel(50))
    histogram[:, 96:] = 0
    histogram[3, 120, 7] = 1
    assert np.array_equal(without_noise(histogram), histogram)


def test_a_hot_pixel_goes_but_a_burst_and_a_thin_line_stay():
    scene = np.zeros((20, 32, 48), np.uint8)
    scene[2:6, 3, 3] = 10
    scene[:10, 10, 5:30] = 1
    noisy = scene.copy()
    noisy[:10:2, 0, 47] = 1
    noisy[[0, 1, 12, 13, 19], 20, 20] = 1
    assert np.array_equal(without_noise(noisy), scene)


@pytest.mark.parametrize("hz", [2, 5, 20])
def test_an_edge_stays_and_most_of_the_background_goes(hz):
    noisy = noise(NoiseLevel(hz, hot_share=0.001))
    assert background_rate(noisy[:10].any(axis=0)) == pytest.approx(hz / 20, rel=0.2)
    noisy[:4, 20:80, 50:53] += 1
    before = noisy.copy()
    filtered = without_noise(noisy)
    assert np.array_equal(noisy, before) and np.array_equal(filtered[:10, 21:79, 50:53], noisy[:10, 21:79, 50:53])
    assert filtered[10:].any(axis=0).mean() < 0.25 * noisy[10:].any(axis=0).mean()


@pytest.mark.parametrize("seed", range(12))
def test_any_size_and_layout_gives_scipys_neighbourhoods_for_each_polarity(seed):
    rng = np.random.default_rng(seed)
    level = NoiseLevel(100 * rng.random() ** 2, 0.1 * rng.random(), rng.random())
    histogram = noise(level, Size(*rng.integers(1, 90, 2).tolist()), seed)
    events = histogram.sum(axis=0, dtype=int)
    in_neighbours = ndimage.convolve(events, [[1, 1, 1], [1, 0, 1], [1, 1, 1]], mode="constant")
    is_hot = (events > in_neighbours) & (np.count_nonzero(histogram[:10] + histogram[10:], axis=0) >= 5)
    expected = []
    for bins in histogram[:10] * ~is_hot, histogram[10:] * ~is_hot:
        nearby = ndimage.convolve(bins.sum(axis=0, dtype=int), np.ones((3, 3), int), mode="constant")
        expected.append(bins * (nearby >= least_support(background_rate(bins.any(axis=0)))))
    assert np.array_equal(without_noise(np.asfortranarray(histogram)), np.concatenate(expected))


def test_a_spec_without_the_filter_is_stored_as_format_version_1_stored_it():
    assert PLAIN.model_dump_json() == '{"sensor":[128,96],"window_us":100000,"classes":["a"],"downsample":1}'
    assert DetectorSpec.model_validate_json(FILTERED.model_dump_json()) == FILTERED


def test_datasets_and_detect_filter_alike_and_only_for_a_model_that_records_it():
    events = SensorNoise(NoiseLevel(5), PLAIN.sensor, 0).events(0, WINDOW_US)
    events = events[np.argsort(events["t"])]
    recording, histogram = hsvt_deploy.open_recording(events, PLAIN.sensor), stacked_histogram(events, PLAIN.sensor)
    assert without_noise(histogram).sum() < 0.2 * histogram.sum()
    for spec, expected in (PLAIN, histogram), (FILTERED, without_noise(histogram)):
        assert np.array_equal(list(EventFrames(recording, spec, None).histograms()), [expected])
        assert np.array_equal(SensorFit(spec.sensor, spec).network_input(histogram), expected)


@pytest.mark.parametrize("camera", [Size(64, 48), Size(64, 24), Size(256, 96), Size(128, 48)])
def test_a_camera_of_another_size_is_filtered_too(camera):
    histogram = noise(NoiseLevel(5), camera)
    histogram[:2, 4:8, 4:8] += 1  # An object, which stays.
    plain, filtered = (SensorFit(camera, spec).network_input(histogram).sum() for spec in (PLAIN, FILTERED))
    assert 0 < filtered < 0.3 * plain


def test_training_filters_the_noise_that_it_adds(scenes):
    def frames(**options):
        settings = TrainOptions(steps=6, clip_frames=1, hot_pixels=0, **options)
        return np.concatenate([batch.histograms for batch in load_batches(data, settings)])

    data = index_dataset(scenes, TrainOptions())
    clean, before, after = frames(noise_hz=0), frames(noise_hz=50, noise_filter=False), frames(noise_hz=50)
    noisy = (before != clean).any(axis=(1, 2, 3))
    assert after.sum() < before.sum() and np.array_equal(after[noisy], [without_noise(each) for each in before[noisy]])
