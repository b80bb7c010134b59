"""This module runs the nodes that a model leaves to ONNX Runtime. Only it imports that to do so."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune import cores
from autotune.errors import Error

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class OnnxRuntimeError(Error):
    """ONNX Runtime refused a model or its inputs."""


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class Session:
    """`model` is a serialized ONNX model, and `folder` holds its external weights."""

    def __init__(self, model: bytes, folder: Path | None = None, threads: int = 1) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors arrive as exceptions.
        options.intra_op_num_threads = threads
        # Its threads sleep once they have no work, since our kernels need the cores next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if folder:
            options.add_session_config_entry(WEIGHTS_FOLDER, str(folder))
        with _failing_clearly(), cores.unbound():
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )

    @property
    def results(self) -> list[tuple[str, list[int | str | None]]]:
        """Return what it has inferred of each output: a type such as "tensor(float)", and sizes."""
        return [(each.type, each.shape) for each in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        with _failing_clearly():
            return self._session.run(None, feeds)  # type: ignore[no-any-return]


@contextmanager
def _failing_clearly() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no other base class.
        text = " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ")
        raise OnnxRuntimeError(f"ONNX Runtime says: {text}") from None
