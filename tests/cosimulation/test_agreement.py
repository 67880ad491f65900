import numpy as np
import pytest

from hsvt_deploy.cosimulation.agreement import compare_predictions


def compared(column, anchors, factor):
    """The last anchor has the largest size that the head can give, as one that was never trained may."""
    expected = np.tile(np.float32([160, 120, 15, 40, 0.5, 0.5]), (100, 1))
    expected[-1, 3] = 704_847
    found = expected.copy()
    found[anchors, column] *= factor
    return compare_predictions("model", found, expected, None, allowed=1e-3, longest_side=320)


@pytest.mark.parametrize(("column", "layer"), [(0, "boxes"), (3, "boxes"), (4, "objectness"), (5, "classes")])
def test_a_box_far_larger_than_the_frame_hides_no_error(column, layer):
    assert compared(column, slice(-1), 1.02).layer == layer


def test_sizes_count_up_to_the_frames():
    assert compared(3, -1, 0.5) is None
    assert compared(3, -1, 1e-4).layer == compared(3, -1, np.nan).layer == compared(3, 0, np.inf).layer == "boxes"
