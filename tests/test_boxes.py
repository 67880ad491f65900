import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.mask import iou

from hsvt_deploy.boxes import decode_boxes
from hsvt_deploy.spec import DetectorSpec

SPEC = DetectorSpec(sensor="400x400", window_us=1, classes=("a", "b"))


def test_suppression_is_by_class_and_scores_are_products():
    predictions = np.array(
        [
            [52, 50, 20, 20, 0.8, 0.9, 0.1],  # IoU 0.82 with the next, which scores higher
            [50, 50, 20, 20, 1.0, 0.8, 0.1],
            [50, 50, 20, 20, 0.5, 0.1, 0.6],  # the same box in the other class
            [60, 50, 20, 20, 0.2, 0.5, 0.1],  # IoU 0.33
            [0, 100, 20, 10, 0.1, 0.5, 0.1],  # half outside
            [200, 200, 9, 9, 0.01, 0.05, 0.0],  # below 0.001
        ],
        np.float32,
    )
    boxes = decode_boxes(predictions, 7, SPEC)
    assert boxes[["t", "x", "y", "w", "h", "class_id"]].tolist() == [
        (7, 40, 40, 20, 20, 0),
        (7, 40, 40, 20, 20, 1),
        (7, 50, 40, 20, 20, 0),
        (7, 0, 95, 10, 10, 0),
    ]
    assert boxes["class_confidence"] == pytest.approx([0.8, 0.3, 0.1, 0.05])


def test_boxes_return_to_the_sensors_pixels():
    spec = SPEC.model_copy(update={"downsample": 2})
    boxes = decode_boxes(np.array([[50, 60, 20, 10, 1, 1, 0]], np.float32), 0, spec)
    assert boxes[["x", "y", "w", "h"]].tolist() == [(80, 110, 40, 20)]


@given(st.integers(0, 10**6))
def test_suppression_equals_a_plain_greedy_one_on_cocos_iou(seed):
    rng = np.random.default_rng(seed)
    predictions = rng.uniform([100, 100, 5, 5, 0.1, 0.1, 0], [160, 160, 60, 60, 1, 1, 0], (60, 7)).astype(np.float32)
    scores = predictions[:, 4] * predictions[:, 5]
    corners = np.column_stack([predictions[:, :2] - predictions[:, 2:4] / 2, predictions[:, 2:4]]).astype(float)
    overlaps, kept = iou(corners, corners, [0] * 60), []
    for i in np.argsort(-scores):
        if not (overlaps[i, kept] > 0.45).any():
            kept.append(i)
    assert decode_boxes(predictions, 0, SPEC)["class_confidence"].tolist() == scores[kept].tolist()
