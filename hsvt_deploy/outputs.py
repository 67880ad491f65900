"""Writing results so that nothing is half-written and nobody else's file is replaced."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hsvt_deploy.errors import InputError, describe, reading

RECEIPT = ".hsvt-output.json"
"""Says which command wrote a folder, and which files in it are that command's."""

_STAGING_PREFIX = ".hsvt-partial-"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is whole and on disk."""
    scratch = path.with_name(f"{_STAGING_PREFIX}{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def files_written_by(command: str, folder: Path) -> set[str]:
    """The files that `command` left in `folder`. Refuses a folder that is somebody else's."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file; --out takes a folder")
    if all(entry.name.startswith(_STAGING_PREFIX) for entry in folder.iterdir()):
        return set()
    receipt_path = folder / RECEIPT
    if receipt_path.is_file():
        with reading(receipt_path, "list of written files"):
            receipt = json.loads(receipt_path.read_bytes())
            if receipt["command"] == command:
                # A receipt may have travelled with the folder: it has no say outside it.
                return set(receipt["files"]) & _files_in(folder)
    raise InputError(f"{folder}: holds files that `hsvt {command}` did not write; choose a new or empty folder")


def write_receipt(command: str, folder: Path, files: set[str]) -> None:
    with atomic_file(folder / RECEIPT) as scratch:
        scratch.write_text(json.dumps({"command": command, "files": sorted(files)}, indent=1))


@contextmanager
def output_folder(command: str, folder: Path) -> Iterator[Path]:
    """Yield an empty staging folder whose files reach `folder` only if the block succeeds.

    They replace what the same command wrote there before. Files added by others stay.
    """
    files_written_by(command, folder)
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    try:
        holder = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=nearest))
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({describe(error)})") from error
    try:
        staging = holder / "output"  # mkdtemp's own folder is private; this one follows the umask
        staging.mkdir()
        yield staging
        _publish(command, staging, folder)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _publish(command: str, staging: Path, folder: Path) -> None:
    new, old = _files_in(staging), files_written_by(command, folder)
    if not folder.exists():
        write_receipt(command, staging, new)
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging.rename(folder)
        return
    for name in sorted(new - old):
        if (folder / name).exists():
            raise InputError(f"{folder / name}: was not written by `hsvt {command}`; move it or choose another folder")
    write_receipt(command, folder, new | old)
    # Old files go first, so that an interruption leaves files missing, never two versions mixed.
    for name in old:
        (folder / name).unlink()
        with suppress(OSError):
            os.removedirs((folder / name).parent)  # stops at `folder`, which holds the receipt
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    write_receipt(command, folder, new)
