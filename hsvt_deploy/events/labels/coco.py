"""Reads COCO's labels for detection, also with the videos that COCO-VID and TAO add."""

import json
from pathlib import Path
from typing import Any

from hsvt_deploy.events.labels.annotations import (
    Annotations,
    Image,
    enclosing,
    rotated,
    split_image_name,
    stated_size,
)
from hsvt_deploy.spec import MAX_CLASSES


def read_coco(path: Path) -> Annotations:
    """Crowds are set apart: such a box surrounds many objects, and is none of them."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_without_outline)
    except json.JSONDecodeError as error:
        raise ValueError(f"truncated, or not JSON: {error}") from error
    if isinstance(content, list) and content and isinstance(content[0], dict) and "image_id" in content[0]:
        raise ValueError("it is a list of COCO results, which `hsvt score` reads; labels also list their images")
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        found = ", ".join(list(content)[:8]) if isinstance(content, dict) else "no keys"
        raise ValueError(f"COCO labels have images and annotations, and this JSON has {found or 'no keys'}")
    try:
        return _annotations(content)
    except KeyError as error:
        raise ValueError(f"an entry lacks its {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"an entry has a value of another type than in COCO: {error}") from error


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a large file, so each is let go as soon as it is parsed."""
    outline = entry.pop("segmentation", None)
    if outline and not entry.get("bbox") and isinstance(outline, list):
        points = [float(value) for polygon in outline for value in polygon]
        entry["bbox"] = enclosing(points[::2], points[1::2]) if points else None
    return entry


def _annotations(content: dict[str, Any]) -> Annotations:
    found = Annotations("coco")
    videos = {video["id"]: video.get("name") or video.get("file_name") for video in content.get("videos") or ()}
    images = {str(image["id"]): found.add_image(_image(image, videos)) for image in content["images"]}
    if len(images) < len(found.images):
        raise ValueError("two of its images have the same id")
    names = _class_names(content)
    found.image_ids = list(images)
    found.category_ids = {key: found.add_class(name) for key, name in names.items()}
    for entry in content["annotations"]:
        is_crowd = any(entry.get(key) not in (None, 0, "0") for key in ("iscrowd", "ignore"))
        if is_crowd or not entry.get("bbox"):
            found.left_out["crowd_boxes" if is_crowd else "other_shapes"] += 1
        # An ignored region may belong to no class, and then affects no class's score.
        if entry.get("bbox") and not (is_crowd and str(entry.get("category_id")) not in names):
            for key, known in (("image_id", images), ("category_id", names)):
                if str(entry[key]) not in known:
                    raise ValueError(f"an annotation has the {key} {entry[key]}, which the file does not list")
            if len(entry["bbox"]) != 4:
                raise ValueError(f"a bbox has {len(entry['bbox'])} values, not left, top, width and height")
            left, top, width, height = map(float, entry["bbox"])
            extras = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}  # CVAT's
            track = entry.get("track_id", entry.get("instance_id", extras.get("track_id")))
            found.add_box(
                images[str(entry["image_id"])],
                rotated((left, top, width, height), float(extras.get("rotation") or 0)),
                names[str(entry["category_id"])],
                int(track) if str(track).isdecimal() else 0,
                1 if entry.get("score") is None else float(entry["score"]),
                is_crowd,
            )
    return found


def _image(entry: dict[str, Any], videos: dict[Any, Any]) -> Image:
    name, video_id = str(entry.get("file_name") or ""), entry.get("video_id")
    video = split_image_name(name)[0] if video_id is None else str(videos.get(video_id) or video_id)
    size = stated_size(entry.get("width"), entry.get("height"))
    if (index := entry.get("frame_index")) is not None:  # TAO's
        return Image(video, name, size, int(index), from_zero=True)
    return Image(video, name, size, None if entry.get("frame_id") is None else int(entry["frame_id"]))


def _class_names(content: dict[str, Any]) -> dict[str, str]:
    """Return the name of each category that becomes a class, in the order of their ids."""
    used = {str(entry["category_id"]) for entry in content["annotations"] if "category_id" in entry}
    categories = content.get("categories") or [{"id": key} for key in used]
    # Roboflow lists the parent of all classes as a category. LVIS has more categories than a box can name.
    parents = {entry.get("supercategory") for entry in categories if entry.get("supercategory") != entry.get("name")}
    names = {
        str(entry["id"]): str(entry.get("name") or entry["id"])
        for entry in categories
        if str(entry["id"]) in used or (entry.get("name") not in parents and len(categories) <= MAX_CLASSES)
    }
    return {key: names[key] for key in sorted(names, key=lambda key: (len(key), key))}
