"""What a model is compiled from. Nothing here imports onnx until a graph is needed."""

import hashlib
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.disk_cache import stamp
from autotune.errors import Error

if TYPE_CHECKING:
    import onnx_ir as ir

    from autotune.graph.inputs import Shapes


class Source:
    """A path, an `onnx.ModelProto` or a `torch.export.ExportedProgram`."""

    def __init__(self, model: Any) -> None:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if isinstance(model, str | os.PathLike):
            self.label, self._model = str(model), Path(model).expanduser().absolute()
            if not self._model.is_file():
                raise Error(f"there is no file {model}")
        elif kinds & {"ModelProto", "ExportedProgram"}:
            self.label, self._model = "MODEL.onnx", model if "ModelProto" in kinds else _onnx(model)
        else:
            wanted = "a path, an onnx.ModelProto or a torch.export.ExportedProgram"
            raise Error(f"a model is {wanted}, not {type(model).__name__}")
        self.identity = self._identity()
        self.weight_stamps: dict[Path, str] = {}  # of each external file, when it was first seen
        self._knows_weight_files = False

    @property
    def is_file(self) -> bool:
        return isinstance(self._model, Path)

    @property
    def files(self) -> list[Path]:
        """The model's file and its external weights. It parses the model if nothing has yet."""
        if not self.is_file:
            return []
        if not self._knows_weight_files:
            _require_onnx()
            from autotune.graph.reading import external_files, parse

            self.note_weight_files(sorted(external_files(parse(self._model))))
        return [self._model, *self.weight_stamps]

    def read(self, shapes: "Shapes") -> "ir.Graph":
        _require_onnx()
        from autotune.graph.reading import external_files, read

        graph = read(self._model, shapes)
        self.note_weight_files(sorted(external_files(graph)) if self.is_file else [])
        return graph

    def note_weight_files(self, files: list[Path]) -> None:
        self._knows_weight_files = True
        for file in files:
            self.weight_stamps.setdefault(file, stamp([file]))

    def require_unchanged(self) -> None:
        for file, then in self.weight_stamps.items():
            if stamp([file]) != then:
                raise Error(f"{file} has changed since {self.label} was compiled; compile it again")
        if self._identity() != self.identity:
            raise Error(f"{self.label} has changed since it was compiled; compile it again")

    def _identity(self) -> str:
        if isinstance(self._model, Path):
            return stamp([self._model])
        return hashlib.sha256(self._model.SerializeToString()).hexdigest()


def _require_onnx() -> None:
    if not importlib.util.find_spec("onnx_ir"):
        raise Error("reading a model needs onnx: in the clone, pip install '.[onnx]'")


def _onnx(program: Any) -> Any:
    import torch

    if not importlib.util.find_spec("onnxscript"):
        raise Error("an ExportedProgram needs onnxscript: in the clone, pip install '.[torch]'")
    try:
        exported = torch.onnx.export(program, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise Error(
            f"PyTorch cannot write the program as ONNX: {error.__cause__ or error}"
        ) from error
    assert exported is not None
    return exported.model_proto
