import json

import pytest

from hsvt_deploy import inspect

EXTENT = "the events' extent; the file states no sensor"


@pytest.mark.parametrize(
    ("name", "counts", "times_us", "size", "stated"),
    [
        ("gen1_street.npz", (369_396, 128_136), (20520003, 20759999), (304, 240), False),
        ("gen3_evt2.raw", (521_252, 185_861), (913716224, 913812095), (640, 480), False),
        ("gen4_evt3.raw", (219_596, 115_532), (11718656, 11727467), (1280, 720), False),
        ("dvx.aedat4", (111_954, 55_023), (1605537493718345, 1605537494308262), (320, 240), True),
        ("ncars_td.dat", (2_009, 1_350), (0, 99952), (78, 42), False),
        ("slider_depth.txt", (50_000, 21_147), (3811, 174156), (240, 180), False),
    ],
)
def test_real_cameras(outside_data, hsvt, name, counts, times_us, size, stated):
    facts = json.loads(hsvt("inspect", outside_data / "recordings" / name, "--json").stdout)
    keys = ("events", "on_events", "t_first_us", "t_last_us", "width", "height", "size_from")
    assert [facts[key] for key in keys] == [*counts, *times_us, *size, "the file" if stated else EXTENT]


@pytest.mark.parametrize(
    ("name", "label_format", "boxes"),
    [
        ("labels/1mpx_bbox.npy", "prophesee", 22_459),
        ("labels/dsec_tracks.npy", "prophesee", 912),
        ("pets-video/gt.txt", "mot", 3598),
        ("pedro/xml/train/frame0017525.xml", "voc", 4),
        ("pedro/yolo/train/frame0017525.txt", "yolo", 4),
    ],
)
def test_real_labels(outside_data, name, label_format, boxes):
    facts = inspect(outside_data / name)
    assert (facts["kind"], facts["format"], facts["boxes"]) == ("labels", label_format, boxes)


def test_a_size_is_never_invented_and_can_be_set(tmp_path, hsvt, refused):
    path = tmp_path / "a.txt"
    path.write_text("5 10 3 1\n9 2 7 0\n")
    assert f"width: 11\nheight: 8\nsize_from: {EXTENT}" in hsvt("inspect", path).stdout
    assert "width: 240\nheight: 180\nsize_from: --sensor" in hsvt("inspect", path, "--sensor", "240X180").stdout
    refused("inspect", path, "--sensor", "10x10", naming=[path, "x=10", "10x10"])
    refused("inspect", path, "--sensor", "big", naming=["WIDTHxHEIGHT"])


def test_labels_and_bundles(scenes, bundle):
    labels = inspect(scenes / "val/scene3_bbox.npy")
    assert (labels["frames"], labels["t_first_us"], labels["t_last_us"]) == (12, 50_000, 600_000)
    facts = inspect(bundle)
    assert (facts["kind"], facts["width"], facts["classes"]) == ("bundle", 90, ["box", "disc"])


def test_an_architecture_has_the_papers_size(hsvt):
    facts = json.loads(hsvt("inspect", "--size", "tiny", "--json").stdout)
    assert facts["parameters"] == pytest.approx(4.1e6, rel=0.01)
    assert facts["macs"]["backbone_ann"] == pytest.approx(4199.5e6 / 8, rel=0.001)


def test_what_is_none_of_these(tmp_path, refused):
    refused("inspect", tmp_path / "gone.dat", naming=["gone.dat", "no such"])
    (tmp_path / "a.png").write_bytes(b"picture")
    refused("inspect", tmp_path / "a.png", naming=["a.png", ".aedat4"])
