"""Opening a recording by its file name."""

from collections.abc import Callable
from pathlib import Path

from hsvt_deploy.errors import InputError
from hsvt_deploy.events.dat import DatRecording
from hsvt_deploy.events.recording import Recording

READERS: dict[str, Callable[[Path], Recording]] = {".dat": DatRecording}


def open_recording(path: str | Path) -> Recording:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such recording")
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: not a known kind of recording ({', '.join(READERS)})")
    return READERS[path.suffix.lower()](path)
