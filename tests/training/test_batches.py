from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsvt_deploy.events.event_array import make_events
from hsvt_deploy.events.histogram import stacked_histogram
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.spec import Size
from hsvt_deploy.training.augmentation import View, reversed_in_time
from hsvt_deploy.training.cluster import Cluster
from hsvt_deploy.training.data import IndexedSource, index_dataset
from hsvt_deploy.training.learner import Learner
from hsvt_deploy.training.loading import load_batches
from hsvt_deploy.training.options import RECIPES, TrainOptions
from hsvt_deploy.training.sampling import ClipSampler

# As in GEN1: labels now and then, with long gaps.
SPARSE = [IndexedSource(None, 300, np.array([*range(10, 100, 5), 250, 255])) for _ in range(4)]


def test_half_the_batch_streams_and_every_clip_has_a_label():
    options = TrainOptions(steps=200, batch=4, clip_frames=7, stream_clips=1000, crop_steps=0.5, overlay=0)
    batches = list(ClipSampler(SPARSE, options).batches())
    for before, after in pairwise(batches):
        for old, new in zip(before, after, strict=True):
            (excerpt,) = new.excerpts
            assert np.isin(np.arange(7) + excerpt.start, SPARSE[0].labelled).any()
            if new.continues:
                assert (excerpt, new.cropped) == (
                    old.excerpts[0]._replace(start=old.excerpts[0].start + 7),
                    old.cropped,
                )
    shares = np.mean([[clip.continues for clip in batch] for batch in batches], axis=0)
    assert shares[:2].min() > 0.6 and not shares[2:].any()


def test_processes_train_on_different_recordings():
    def seen(rank):
        batches = ClipSampler(SPARSE, TrainOptions(steps=50), rank, world=2).batches()
        return {excerpt.recording for batch in batches for clip in batch for excerpt in clip.excerpts}

    assert (seen(0), seen(1)) == ({0, 1}, {2, 3})


@given(st.integers(0, 10**6))
def test_boxes_stay_on_their_events_in_any_view(seed):
    histogram, corners = np.zeros((20, 60, 90), np.uint8), np.array([[30.0, 10, 50, 40]])
    histogram[3, 10:40, 30:50] = 2
    view = View.random(seed, Size(90, 60), Size(64, 48), corners, TrainOptions(zoom=2, stretch=1.3))
    canvas = np.zeros((48, 64, 20), np.uint8)
    view.paint(histogram, canvas, seed)
    ((x, y, width, height),), (visible,) = view.map_boxes(corners)
    assert set(np.unique(canvas)) <= {0, 2} and canvas.sum() == canvas[..., 3].sum()
    if visible:
        rows, columns = np.nonzero(canvas[..., 3])
        painted = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(painted, [x - width / 2, y - height / 2, x + width / 2, y + height / 2], atol=0.51)


def test_a_batch_is_the_recordings_frames_and_labels(scenes):
    options = TrainOptions(steps=1, batch=2, clip_frames=3, zoom=1, flip=False, overlay=0, drop_events=0, stretch=1)
    data = index_dataset(scenes, options)
    (batch,), (clips,) = load_batches(data, options), ClipSampler(data.train, options).batches()
    excerpt = clips[1].excerpts[0]
    footage = data.train[excerpt.recording].source.open(data.spec)
    assert np.array_equal(batch.histograms[1::2], np.stack(list(footage.histograms(excerpt.start, excerpt.start + 3))))
    expected = footage.labels[footage.labels["t"] == footage.ends_us[excerpt.start + 2]]
    found = batch.labels[batch.labelled.tolist().index(2 * 2 + 1), : len(expected)]
    np.testing.assert_allclose(found[:, 0], expected["x"] + expected["w"] / 2, atol=1e-4)
    assert found[:, 4].tolist() == expected["class_id"].tolist()


def test_zooming_out_has_its_own_limit():
    options, size = TrainOptions(zoom=3, zoom_out=1.5, stretch=1), Size(90, 60)
    zooms = [View.random(seed, size, size, np.empty((0, 4)), options).scale[1] for seed in range(3000)]
    assert np.quantile(zooms, [0, 0.5, 1]) == pytest.approx([1 / 1.5, 2**0.5, 3], rel=0.1)


def test_a_window_played_backwards_is_that_of_the_reversed_events():
    x, t, on = np.arange(4), np.array([0, 150, 420, 1000]), np.array([True, False, True, True])
    forwards, backwards = make_events(t, x, x, on), make_events(1000 - t, x, x, ~on)[::-1]
    found = reversed_in_time(stacked_histogram(forwards, Size(4, 4)))
    assert np.array_equal(found, stacked_histogram(backwards, Size(4, 4)))


def test_clips_played_backwards_end_on_the_labels_of_their_starts(scenes):
    plain = {"zoom": 1, "flip": False, "overlay": 0, "drop_events": 0, "stretch": 1, "noise_hz": 0, "hot_pixels": 0}
    options = TrainOptions(steps=30, batch=1, clip_frames=3, reverse_time=True, **plain)
    data, directions, last = index_dataset(scenes, options), [], None
    for batch, (clip,) in zip(load_batches(data, options), ClipSampler(data.train, options).batches(), strict=True):
        (excerpt,) = clip.excerpts
        directions.append(excerpt.backwards)
        if excerpt.backwards:
            assert not clip.continues or excerpt == last._replace(start=last.start - 3)
            footage = data.train[excerpt.recording].source.open(data.spec)
            assert len(batch.labelled) == min(excerpt.start, 3)
            for step, found in zip(batch.labelled.tolist(), batch.labels, strict=True):
                end_us = footage.ends_us[excerpt.start - step]
                assert np.array_equal(batch.histograms[step], footage.histogram_at(end_us)[::-1])
                expected = footage.labels[footage.labels["t"] == end_us - data.spec.window_us]
                np.testing.assert_allclose(found[: len(expected), 0], expected["x"] + expected["w"] / 2, atol=1e-4)
        last = excerpt
    assert 0.2 < np.mean(directions) < 0.8


def test_time_is_not_reversed_where_no_window_starts_at_a_label(scenes):
    """Labels 50 ms apart give windows of 40 ms that are 50 ms apart too."""
    options = TrainOptions(steps=20, window_ms=40, reverse_time=True)
    data = index_dataset(scenes, options)
    assert any("no clip is played backwards" in remark for remark in data.remarks)
    assert not any(clip.excerpts[0].backwards for batch in ClipSampler(data.train, options).batches() for clip in batch)


def test_the_smallest_crop_gives_batch_norm_two_positions(scenes):
    options = TrainOptions(steps=1, batch=1, clip_frames=1, crop="32x32", crop_steps=1, width=0.25)
    (batch,) = load_batches(index_dataset(scenes, options), options)
    losses = Learner(HsVT(options.architecture(), 2), options, Cluster(torch.device("cpu"))).learn(batch)
    assert losses["total"].isfinite()


@pytest.mark.parametrize(("split", "shape"), [(1, (20, 40)), (2, (32, 64)), (3, (32, 64))])
def test_crops_grow_to_whole_windows_of_split_attention(scenes, split, shape):
    """A 90x60 frame has windows of 1x2 tokens at a split of 2, and of one token at 3."""
    options = TrainOptions(steps=1, crop="40x20", crop_steps=1, attention_split=split)
    (batch,) = load_batches(index_dataset(scenes, options), options)
    assert batch.histograms.shape[2:] == shape


def test_loader_processes_give_the_same_batches(scenes):
    alone, shared = (TrainOptions(steps=4, workers=workers, drop_events=0.5) for workers in (0, 2))
    data = index_dataset(scenes, alone)
    torch.testing.assert_close(list(load_batches(data, shared, 1)), list(load_batches(data, alone))[1:])


def test_noise_comes_in_the_last_quarter_of_the_steps_and_a_teacher_sees_none(scenes):
    common = {"steps": 20, "batch": 16, "clip_frames": 1, "overlay": 0, "noise_filter": False}
    noisy, clean = TrainOptions(teacher_steps=1, **common), TrainOptions(noise_hz=0, hot_pixels=0, **common)
    data, added = index_dataset(scenes, noisy), []
    for batch, expected in zip(load_batches(data, noisy), load_batches(data, clean), strict=True):
        assert torch.equal(batch.clean_histograms, expected.histograms) and torch.equal(batch.labels, expected.labels)
        added.append((batch.histograms.int() - expected.histograms).sum((1, 2, 3)).numpy())
    hz = np.array(added) / (90 * 60 * 0.05)
    assert not hz[:15].any() and hz[15].any() and hz.min() == 0 and 7 < hz.max() < 12
    assert 0.4 < np.mean(hz[15:] == 0) < 0.8


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_papers_recipes_add_no_noise(recipe):
    options = TrainOptions(recipe=recipe)
    assert (options.noise_hz, options.hot_pixels, options.noise_filter) == (0, 0, False)
