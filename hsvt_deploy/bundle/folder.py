"""Opening a bundle, and refusing one whose files or wiring are broken."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from hsvt_deploy.bundle.manifest import (
    FORMAT_VERSION,
    HISTOGRAM,
    MANIFEST_FILE,
    PREDICTIONS,
    STATE_PREFIX,
    AnnPartition,
    Manifest,
)
from hsvt_deploy.errors import InputError, check_format_version, reading


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def path(self, file: str | None) -> Path:
        assert file is not None, "call `require` first"
        return self.folder / file

    def require(self, part: str, purpose: str) -> None:
        if part in self.manifest.lacks:
            raise InputError(
                f"{self.folder}: the bundle lacks its {part.upper()} files, which {purpose} needs; "
                "export it again with --onnx --nir"
            )

    def sha256(self) -> str:
        """One hash over the manifest and every file that it names."""
        digest = hashlib.sha256()
        for name in [MANIFEST_FILE, *self.manifest.files()]:
            with self.path(name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def open_bundle(folder: str | Path) -> Bundle:
    folder = Path(folder)
    path = folder / MANIFEST_FILE
    if not path.is_file():
        cause = f"not a bundle: it has no {MANIFEST_FILE}" if folder.exists() else "no such bundle"
        raise InputError(f"{folder}: {cause}; `hsvt export` makes one from a checkpoint")
    with reading(path, "manifest"):
        stored = json.loads(path.read_bytes())
        check_format_version(path, stored.get("format_version"), FORMAT_VERSION)
        manifest = Manifest.model_validate(stored)
        _check_wiring(manifest)
    for name in manifest.files():
        if not (folder / name).is_file():
            raise InputError(f"{folder / name}: missing from the bundle")
    return Bundle(folder, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _check_wiring(manifest: Manifest) -> None:
    circuits = {circuit.name for circuit in manifest.circuits}
    for snn in manifest.snn_partitions:
        if snn.name not in circuits or (snn.file is None and "nir" not in manifest.lacks):
            raise ValueError(f"the partition {snn.name} has no circuit or no file")
    if "onnx" in manifest.lacks:
        return
    if manifest.whole_model is None or not all(partition.file for partition in manifest.ann_partitions):
        raise ValueError("an ONNX file is not named")
    available = {HISTOGRAM}
    for partition in manifest.partitions:
        dense = isinstance(partition, AnnPartition)
        for name in partition.inputs if isinstance(partition, AnnPartition) else [partition.input]:
            if name not in available and not (dense and name.startswith(STATE_PREFIX)):
                raise ValueError(f"no partition before {partition.name} gives its input {name}")
        available.update(partition.outputs if isinstance(partition, AnnPartition) else [partition.output])
    if PREDICTIONS not in available:
        raise ValueError(f"no partition gives the {PREDICTIONS}")
