import json
import re
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hsvt_deploy import InputError, inspect, score
from hsvt_deploy.events.labels.annotations import split_image_name
from hsvt_deploy.events.labels.assignment import read_video_labels
from hsvt_deploy.events.labels.frame_labels import is_coco_or_cvat, read_frame_labels

PLACE = ["t", "x", "y", "w", "h", "class_id"]
SIZE = "<original_size><width>64</width><height>48</height></original_size>"
LABELS = (
    "<labels><label><name>van</name></label><label><name>blurred</name><type>tag</type></label>"
    "<label><name>car</name><type>rectangle</type></label></labels>"
)


def coco(names, annotations=None, **more):
    """By default, image `n` has one box at x = n."""
    images = [
        {"id": 100 - n, "width": 64, "height": 48} | (name if isinstance(name, dict) else {"file_name": name})
        for n, name in enumerate(names)
    ]
    annotations = annotations or [{"image_id": 100 - n, "bbox": [n, 2, 3, 4]} for n in range(len(names))]
    annotations = [{"id": n, "image_id": 100, "category_id": 10} | entry for n, entry in enumerate(annotations)]
    categories = [{"id": 10, "name": "car"}, {"id": 2, "name": "van"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories} | more)


def cvat(body, meta=f"<task><mode>interpolation</mode>{LABELS}{SIZE}</task>"):
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations><meta>{meta}</meta>{body}</annotations>'


def box(frame, left, keyframe=1, outside=0):
    flags = f'frame="{frame}" keyframe="{keyframe}" outside="{outside}"'
    return f'<box {flags} xtl="{left}" ytl="2" xbr="{left + 3}" ybr="6"><attribute name="a">b</attribute></box>'


def track(*boxes, more=""):
    return f'<track id="7" label="car" {more}>{"".join(boxes)}</track>'


def write(folder, text, encoding="utf-8"):
    path = folder / ("labels.xml" if text.startswith("<") else "labels.json")
    path.write_text(text, encoding)
    return path


def read(folder, text, video="clip.mp4", **options):
    return read_video_labels(write(folder, text), [Path(video)], **options)[0]


def frames_and_lefts(labels):
    return labels.boxes[["t", "x"]].tolist()


def test_real_files(outside_data):
    path = outside_data / "awkward/coco_val.json"
    labels, truth = read_frame_labels(path), COCO(path)
    (single,) = truth.loadAnns(truth.getAnnIds(iscrowd=False))
    assert labels.boxes[list("xywh")].tolist() == [tuple(single["bbox"])]
    assert (labels.classes, labels.left_out, labels.numbered) == (("a", "b", "c"), {"crowd_boxes": 1}, False)
    labels = read_frame_labels(outside_data / "awkward/cvat_video.xml")
    assert (labels.classes, labels.image) == (("klhg", "z U k", "II"), (25, 20))
    assert labels.boxes[PLACE].tolist() == [(10, 3, 4, 7, 1, 2)]
    assert labels.left_out == {"outside_boxes": 2, "other_shapes": 4}


def test_inspect_counts_what_is_left_out(outside_data):
    facts = [inspect(outside_data / "awkward" / name) for name in ("coco_val.json", "cvat_video.xml")]
    assert [(each["format"], each["boxes"]) for each in facts] == [("coco", 1), ("cvat", 1)]
    assert (facts[0]["crowd_boxes"], facts[1]["outside_boxes"], facts[1]["first_frame"]) == (1, 2, 11)


@pytest.mark.parametrize("crowds", [0, 1, 12])
def test_score_takes_coco_labels_as_pycocotools_does(tmp_path, refused, crowds):
    rng = np.random.default_rng(0)
    boxes = [
        {"image_id": 100 - n % 5, "category_id": int(rng.choice([2, 10])), "bbox": rng.uniform(5, 25, 4).tolist()}
        for n in range(40)
    ]
    results = [box | {"bbox": (box["bbox"] + rng.normal(0, 1, 4)).tolist(), "score": rng.random()} for box in boxes]
    boxes = [box | {"id": n + 1, "area": 9, "iscrowd": int(n < crowds)} for n, box in enumerate(boxes)]
    labels = write(tmp_path, coco(list("abcde"), boxes))
    (tmp_path / "found.json").write_text(json.dumps(results))
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.1 < score(labels, tmp_path / "found.json").map == pytest.approx(evaluation.stats[0], abs=1e-6)
    assert score(labels, tmp_path / "found.json").labels == 40 - crowds
    refused("score", tmp_path / "found.json", labels, naming=["swapped"])
    refused("score", write(tmp_path, cvat(track(box(0, 0)))), tmp_path / "found.json", naming=["have no times"])


def test_a_detection_within_a_crowd_is_not_a_false_one(tmp_path, refused):
    person, crowd = {"bbox": [1, 1, 5, 9]}, {"bbox": [20, 0, 40, 40], "iscrowd": 1}
    results = [person | {"score": 0.5}, {"bbox": [30, 9, 5, 9], "score": 0.9}]
    (found := tmp_path / "found.json").write_text(
        json.dumps([each | {"image_id": 100, "category_id": 10} for each in results])
    )
    assert score(write(tmp_path, coco(["a"], [person])), found).map == pytest.approx(0.5)
    assert score(write(tmp_path, coco(["a"], [person, crowd])), found).map == pytest.approx(1)
    refused("score", write(tmp_path, coco(["a"], [crowd])), found, naming=["no label counts"])


def test_coco_by_hand(tmp_path):
    annotations = [
        {"bbox": ["1", "2.5", "3", "4"], "iscrowd": False, "score": 0.5, "attributes": {"track_id": 9}},
        {"bbox": [], "segmentation": [[5, 1, 9, 2, 6, 8], [2, 3, 3, 3, 3, 4]], "category_id": "2"},
        {"bbox": [10, 10, 8, 2], "attributes": {"rotation": 90}},
        {"bbox": [0, 0, 60, 40], "iscrowd": 1, "segmentation": {"counts": "abc", "size": [48, 64]}},
        {"bbox": [0, 0, 60, 40], "ignore": 1},
        {"keypoints": [1, 2, 2]},
    ]
    labels = read(tmp_path, coco(["frame_000000.PNG"], annotations))
    assert (labels.format, labels.classes, labels.image) == ("coco", ("van", "car"), (64, 48))
    assert labels.boxes[PLACE].tolist() == [(0, 1, 2.5, 3, 4, 1), (0, 2, 1, 7, 7, 0), (0, 13, 7, 2, 8, 1)]
    assert labels.boxes[["class_confidence", "track_id"]].tolist() == [(0.5, 9), (1, 0), (1, 0)]
    assert labels.left_out == {"crowd_boxes": 2, "other_shapes": 1}


def test_categories_that_are_no_classes(tmp_path):
    roboflow = [{"id": 0, "name": "cars", "supercategory": "none"}, {"id": 10, "name": "car", "supercategory": "cars"}]
    lvis = [{"id": n, "name": f"thing {n}"} for n in range(1203)]
    assert read(tmp_path, coco(["0.jpg"], categories=roboflow)).classes == ("car",)
    assert read(tmp_path, coco(["0.jpg"], categories=lvis)).classes == ("thing 10",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    for text in (coco(["0.jpg"]), cvat(track(box(0, 0))).replace("utf-8", encoding.removesuffix("-sig"))):
        labels = read_frame_labels(write(tmp_path, text.replace("\n", "\r\n"), encoding))
        assert labels.boxes[PLACE].tolist() == [(0, 0, 2, 3, 4, 1)]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("MOT17-02/img1/000012.jpg", ("MOT17-02/img1/", 12)),
        ("C:\\clips\\a\\frame_0012.JPEG", ("C:/clips/a/frame_", 12)),
        ("frame_000012", ("frame_", 12)),
        ("frame_12_png.rf.0a1b2c3d4e5f60718293a4b5c6d7e8f9.jpg", ("frame_", 12)),
        ("clip_mp4-0012_jpg.rf.0a1b2c3d4e5f60718293a4b5c6d7e8f9.jpg", (".", None)),
        ("cam0/1403636579763555584.png", ("cam0", None)),
    ],
)
def test_frame_numbers_in_names(name, parts):
    assert split_image_name(name) == parts


def test_frames_count_from_what_the_file_or_the_user_says(tmp_path):
    assert frames_and_lefts(read(tmp_path, coco(["f3.jpg", "f1.jpg"]))) == [(0, 1), (2, 0)]
    assert frames_and_lefts(read(tmp_path, coco(["f3.jpg", "f1.jpg"]), first_frame=0)) == [(1, 1), (3, 0)]
    by_id = [{"file_name": name, "frame_id": number} for name, number in (("b.jpg", 1), ("a.jpg", 5))]
    assert frames_and_lefts(read(tmp_path, coco(by_id))) == [(0, 0), (4, 1)]
    assert frames_and_lefts(read(tmp_path, coco([{"file_name": "f31.jpg", "frame_index": 30}]))) == [(30, 0)]
    second_half = coco([{"file_name": "000302.jpg", "frame_id": 1}])
    assert frames_and_lefts(read(tmp_path, second_half, first_frame=1)) == [(301, 0)]
    with pytest.raises(InputError, match=r"start at 302.*--first-frame"):
        read(tmp_path, second_half)


def test_one_file_for_several_videos(tmp_path):
    videos = [{"id": 1, "name": "train/A1"}, {"id": 2, "file_name": "b.avi"}]
    for text in (
        coco(["a1_frame_0.jpg", "b_frame_0.jpg", "a1_frame_1.jpg"]),
        coco(["a1/img1/1.jpg", "b/img1/1.jpg", "a1/img1/2.jpg"]),
        coco([{"video_id": 1, "frame_id": 0}, {"video_id": 2, "frame_id": 0}, {"video_id": 1, "frame_id": 1}]),
    ):
        path = write(tmp_path, json.dumps(json.loads(text) | {"videos": videos}))
        second, first = read_video_labels(path, [Path("b.mp4"), Path("a1/video.mp4")])
        assert (frames_and_lefts(first), frames_and_lefts(second)) == ([(0, 0), (1, 2)], [(0, 1)])
        assert len(read_frame_labels(path).boxes) == 3
        with pytest.raises(InputError, match=r"named like a\.mp4"):
            read_video_labels(path, [Path("a.mp4")])


def test_cvat_tracks_by_hand(tmp_path):
    labels = read(tmp_path, cvat(track(box(4, 10), box(5, 11, keyframe=0), box(7, 13), box(8, 13, outside=1))))
    assert (labels.format, labels.classes, labels.image) == ("cvat", ("van", "car"), (64, 48))
    # Frame 6 was deleted in CVAT.
    assert labels.boxes[[*PLACE, "track_id"]].tolist() == [(t, t + 6, 2, 3, 4, 1, 7) for t in (4, 5, 7)]
    assert labels.left_out == {"outside_boxes": 1}


def test_keyframes_alone_are_joined_at_the_tasks_step(tmp_path):
    job = f"<job><mode>interpolation</mode><frame_filter>step=2</frame_filter>{LABELS}</job>{SIZE}"
    labels = read(tmp_path, cvat(track(box(2, 0), box(6, 8), box(8, 8, outside=1), box(14, 1)), job))
    assert (frames_and_lefts(labels), labels.image) == ([(2, 0), (4, 4), (6, 8), (14, 1)], (64, 48))


def test_cvat_shapes_become_upright_boxes(tmp_path):
    shapes = (
        '<box label="van" xtl="10" ytl="10" xbr="20" ybr="15" rotation="36.869898"/>'  # cos 0.8, sin 0.6
        '<ellipse label="van" cx="20" cy="20" rx="4" ry="2" rotation="45"/>'
        '<polygon label="car" points="5.0,1.0;9.0,2.0;6.0,8.0"/>'
        '<mask label="bus" rle="0, 6" left="1" top="2" width="3" height="2"/>'
        '<tag label="blurred"/><skeleton label="pose"><points label="1" points="1,1"/></skeleton>'
    )
    labels = read(tmp_path, cvat(f'<image id="30" name="frame_000030" width="64" height="48">{shapes}</image>'))
    radius = 10**0.5
    expected = [(9.5, 7.5, 11, 10), (20 - radius, 20 - radius, 2 * radius, 2 * radius), (5, 1, 4, 7), (1, 2, 3, 2)]
    assert np.allclose(labels.boxes[list("xywh")].tolist(), expected)
    assert labels.boxes[["t", "class_id"]].tolist() == [(30, 0), (30, 0), (30, 1), (30, 2)]
    assert (labels.classes, labels.left_out) == (("van", "car", "bus"), {"other_shapes": 2})


def test_a_cvat_task_of_images_is_numbered_by_their_names(tmp_path):
    image = '<image id="{}" name="{}"><box label="car" xtl="{}" ytl="2" xbr="9" ybr="6"/></image>'
    body = image.format(0, "out1.png", 0) + image.format(1, "out11.png", 1)
    assert frames_and_lefts(read(tmp_path, cvat(body, "<task><mode>annotation</mode></task>"))) == [(0, 0), (10, 1)]


def test_a_cvat_project_numbers_its_tasks_frames_in_a_row(tmp_path):
    task = "<task><id>{}</id><mode>interpolation</mode><subset>{}</subset><size>50</size><source>{}</source></task>"
    tasks = task.format(4, "train", "a.mp4") + task.format(5, "train", "b.mp4") + task.format(6, "val", "c.mp4")
    body = "".join(track(box(frame, n), more=f'task_id="{n}"') for n, frame in ((4, 1), (5, 52), (6, 3)))
    path = write(tmp_path, cvat(body, f"<project><tasks>{tasks}</tasks>{LABELS}</project>"))
    found = read_video_labels(path, [Path(f"{name}.mp4") for name in "abc"])
    assert list(map(frames_and_lefts, found)) == [[(1, 4)], [(2, 5)], [(3, 6)]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (coco(["b.jpg"]), "'b.jpg' has no frame number"),
        (coco(["1.jpg", "01.png"]), "the same frame number"),
        (coco(["0.jpg", {"file_name": "1.jpg", "width": 9}]), "9x48 and 64x48"),
        (coco(["0.jpg"], [{"image_id": 3, "bbox": [1, 2, 3, 4]}]), "image_id 3"),
        (coco(["0.jpg"], [{"category_id": 3, "bbox": [1, 2, 3, 4]}]), "category_id 3"),
        (coco(["0.jpg"], [{"bbox": [1, 2, 3, 4, 45]}]), "5 values"),
        (coco(["0.jpg"], [{"bbox": [1, 2, -3, 4]}]), "negative"),
        (coco(["0.jpg"], [{"bbox": [1e300, 2, 3, 4]}]), "not finite"),
        ('[{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 1}]', "COCO results"),
        ('{"shapes": [], "imagePath": "a.jpg"}', "shapes, imagePath"),
        ("PK\x03\x04" + "\0" * 40, "ZIP archive; unpack it"),
        (cvat(track('<box frame="0" xtl="1"/>')), "lacks its 'xbr'"),
        (cvat(track(box(0, 0), box(10**9, 0))), "over 5,000,000 boxes"),
    ],
    ids=lambda value: value[-20:],
)
def test_faults_are_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"labels.*{re.escape(cause)}"):
        read(tmp_path, text)


@pytest.mark.parametrize("text", [coco(["0.jpg", "1.jpg"]), cvat(track(box(0, 1), box(3, 2)))], ids=["coco", "cvat"])
def test_cut_files_are_refused_and_changed_ones_give_boxes_or_one_message(tmp_path, text):
    rng, values = np.random.default_rng(0), list(re.finditer(r'"[^"]*"|\d+', text))
    for _ in range(150):
        with pytest.raises(InputError, match="labels"):
            read(tmp_path, text[: rng.integers(1, len(text))])
        match = values[rng.integers(len(values))]
        value = rng.choice(["null", "[]", "{}", "-1", "1e999", '"nan"', '"-7"', '""', '"1e40"', f'"{10**30}"'])
        try:
            labels = read(tmp_path, text[: match.start()] + value + text[match.end() :])
        except InputError as error:
            assert "labels" in str(error)
        else:
            assert np.isfinite(labels.boxes[list("xywh")].tolist()).all()
            assert labels.boxes["class_id"].max(initial=0) < len(labels.classes)


def test_other_json_and_xml_are_told_apart(tmp_path):
    texts = {coco(["0.jpg"]): True, cvat(""): True, '{"fps": 25}': False, "<annotation/>": False, "<": False}
    assert {text: is_coco_or_cvat(write(tmp_path, text)) for text in texts} == texts


def test_names_that_do_not_tell_the_videos_apart(tmp_path):
    path = write(tmp_path, coco(["day/a/0.jpg", "night/a/0.jpg", "b/0.jpg"]))
    night, other = read_video_labels(path, [Path("night/a.mp4"), Path("night/c.mp4")])
    assert (frames_and_lefts(night), other) == ([(0, 1)], None)
    for videos, cause in ((["a.mp4"], "'day/a/' and 'night/a/'"), (["x/b.mp4", "y/b.mp4"], "x/b.mp4 and y/b.mp4")):
        with pytest.raises(InputError, match=cause):
            read_video_labels(path, list(map(Path, videos)))
