import json

import pytest

from hsvt_deploy import InputError
from hsvt_deploy.outputs import RECEIPT, output_folder


def write(command, folder, files):
    with output_folder(command, folder) as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECEIPT)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_second_run_replaces_its_own_files_and_keeps_the_users(tmp_path):
    write("cosim", tmp_path / "a/b", {"old/x": "1", "same": "1"})
    (tmp_path / "a/b/notes").write_text("mine")
    write("cosim", tmp_path / "a/b", {"same": "2"})
    assert contents(tmp_path / "a/b") == {"same": "2", "notes": "mine"}
    assert not (tmp_path / "a/b/old").exists()


def test_a_users_file_is_not_replaced_by_a_new_output_of_the_same_name(tmp_path):
    write("cosim", tmp_path, {"x": "1"})
    (tmp_path / "y").write_text("mine")
    with pytest.raises(InputError, match="y: was not written"):
        write("cosim", tmp_path, {"x": "2", "y": "2"})
    assert contents(tmp_path) == {"x": "1", "y": "mine"}


def test_the_folders_of_others_are_refused(tmp_path):
    write("export", tmp_path / "bundle", {"x": "1"})
    for folder in (tmp_path, tmp_path / "bundle", tmp_path / "bundle/x"):
        with pytest.raises(InputError, match=str(folder)):
            write("cosim", folder, {"x": "2"})
    assert contents(tmp_path) == {"bundle/x": "1"}


def test_a_failure_leaves_things_as_they_were(tmp_path):
    write("cosim", tmp_path / "old", {"x": "1"})
    for folder in (tmp_path / "old", tmp_path / "new/deep"):
        with pytest.raises(KeyboardInterrupt), output_folder("cosim", folder) as staging:
            (staging / "x").write_text("2")
            raise KeyboardInterrupt
    assert sorted(path.name for path in tmp_path.rglob("*")) == [RECEIPT, "old", "x"]
    assert contents(tmp_path) == {"old/x": "1"}


def test_a_receipt_cannot_claim_files_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "out" / RECEIPT).write_text(json.dumps({"command": "cosim", "files": ["../precious"]}))
    write("cosim", tmp_path / "out", {"x": "1"})
    assert (tmp_path / "precious").exists()
