"""The options of `hsvt export`."""

from pathlib import Path

from pydantic import Field

from hsvt_deploy.spec import CheckedSize, Record


class ExportOptions(Record):
    out: Path = Field(Path("bundle"), description="Folder for the bundle.")
    onnx: bool | None = Field(None, description="Write the ANN partitions and the whole model as ONNX.")
    nir: bool | None = Field(None, description="Write the SNN partitions as NIR. With neither flag, both apply.")
    sensor: CheckedSize | None = Field(None, description="Export for this sensor.  [default: the checkpoint's]")

    @property
    def writes_onnx(self) -> bool:
        return not self.nir if self.onnx is None else self.onnx

    @property
    def writes_nir(self) -> bool:
        return not self.onnx if self.nir is None else self.nir
