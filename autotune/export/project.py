"""Every C library has its kernels, the runtime for its device, and a CMake project."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from autotune import devices, overwriting
from autotune.devices.llvm import clang, instructions, unit
from autotune.errors import Error
from autotune.export import literals
from autotune.export.weights import WeightsFile
from autotune.paths import PathLike
from autotune.plan import Program, compiler_options
from autotune.target import Target, TargetLike
from autotune.target.target import without

_MANIFEST = "manifest.json"
_OLDEST_CAPABILITY = 50  # No nvcc in use goes lower, but nvptx says sm_20 by default.


def placement(target: TargetLike | None, device: str | None) -> devices.Placement:
    """Return the target to export for. A CPU that stands in for a GPU lends it no limits."""
    if (target := devices.wanted_target(target)) and target.libs:
        warnings.warn(
            "a C library holds generated kernels only, so -libs is left out", stacklevel=1
        )
        target = without(target, "libs")
    placed = devices.place(target, device)
    if placed.info and not device and placed.info.target.is_cpu != placed.target.is_cpu:
        placed = devices.Placement(target or placed.target, None)
    # A C library stores nothing in images.
    return replace(placed, target=without(placed.target, "texture_spatial_limit"))


class Project:
    """A project collects a library's programs, and writes its files.

    `library` is "kernels" or "model", and names the folder under files/ that has the rest of its
    source. `asked` is the target as the user wrote it.
    """

    def __init__(self, library: str, name: str, target: Target, asked: TargetLike | None) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise Error(f"a library's name is small letters, digits and underscores, not {name!r}")
        self.library, self.name, self.target = library, name, target
        self.backend = target.kind.attribute("backend")
        if self.backend not in ("cuda", "opencl", "llvm"):
            raise Error(f"there is no C library for {target.kind.name}; use cuda, opencl or llvm")
        self.suffix = "cu" if self.backend == "cuda" else "cl"
        self.programs: dict[str, Program] = {}
        self.kernels: dict[tuple[str, str], int] = {}  # This numbers each (program, kernel).
        # What the builder's machine filled in must not limit the machine that runs the library.
        wanted = Target.current() if asked is None else Target(asked)
        most_threads = wanted and wanted.options.get("compute_units")
        self.has_wide_cut = target.is_cpu and not most_threads
        self._variables = {
            "name": name,
            "NAME": name.upper(),
            "library": library,
            "is_model": library == "model",
            "project": self,
            "backend": self.backend,
            "is_cpu": target.is_cpu,
            "most_threads": most_threads,
            **_backend_variables(target),
        }

    def add(self, name: str, program: Program) -> str:
        """Add a program, and return the path of its source."""
        self.programs[name] = program
        for launch in program.packing + program.launches:
            self.kernels.setdefault((name, launch.kernel), len(self.kernels))
        return self._path(name)

    def add_wide(self, name: str, program: Program) -> str:
        """Add the wide cut of the program `name`, unless its source is here. Return its name."""
        for known, each in self.programs.items():
            if each.source == program.source:
                return known
        while name in self.programs:
            name += "_wide"
        self.add(name, program)
        return name

    def symbol(self, program: str, kernel: str) -> str:
        """Return the linker's name for a kernel that is compiled into the library."""
        return f"{self.name}_llvm_{program}_{kernel}"

    def options(self, program: str) -> list[str]:
        """Return the compiler options that a user's own kernel asks for."""
        return compiler_options(self.programs[program].source)

    @property
    def assembly(self) -> set[str]:
        """Return the processor's extensions that the kernels use in assembly."""
        sources = (each.source for each in self.programs.values())
        return {name for each in sources for name in instructions.in_assembly(each, self.target)}

    @property
    def most_arguments(self) -> int:
        launches = (each for p in self.programs.values() for each in p.packing + p.launches)
        return max((len(launch.arguments) for launch in launches), default=1)

    def write(
        self,
        folder: PathLike,
        described: Mapping[str, Any],
        paths: Iterable[str],
        variables: Mapping[str, Any],
        binaries: Mapping[str, Iterable[Any]] = {},
        inputs: Sequence[Path] = (),
    ) -> dict[str, Any]:
        """Write the files and return the manifest. `paths` are those special to this library."""
        head = {"autotune_export": 1, "name": self.name, "target": str(self.target)}
        manifest = json.dumps({**head, **described}, indent=2) + "\n"
        texts = {_MANIFEST: manifest, **self._kernel_files(), **self._rendered(paths, variables)}
        files = {path: [text.encode()] for path, text in texts.items()}
        _write({**files, **binaries}, Path(folder).expanduser(), inputs)
        return dict(json.loads(manifest))

    def _path(self, program: str) -> str:
        return f"kernels/{program}.{self.suffix}"

    def _kernel_files(self) -> dict[str, str]:
        if self.backend != "llvm":
            return {self._path(name): each.source for name, each in self.programs.items()}
        files = {
            f"src/{file}": (unit.FILES / file).read_text() for file in ("driver.c", "driver.h")
        }
        for name, program in self.programs.items():
            launches, prefix = program.packing + program.launches, f"autotune_{name}_"
            files[self._path(name)] = unit.translation_unit(program.source, launches, prefix)
        # Each library has a driver of its own, so that one program can link several.
        prefixes = {"autotune_": f"{self.name}_llvm_", "AUTOTUNE_": f"{self.name.upper()}_LLVM_"}
        ours = re.compile(rf"\b({'|'.join(prefixes)})")
        return {path: ours.sub(lambda old: prefixes[old[0]], text) for path, text in files.items()}

    def _rendered(self, paths: Iterable[str], variables: Mapping[str, Any]) -> dict[str, str]:
        shared = [
            "CMakeLists.txt",
            "src/extensions.in" if self.backend == "llvm" else "embed.cmake",
            *(f"include/{self.name}/{file}" for file in ("dltensor.h", "status.h")),
            *(f"src/{file}" for file in ("errors.h", "programs.h", "runtime.h")),
        ]
        templates = {path: Path(path).name for path in shared}
        templates |= {path: f"{self.library}/{Path(path).name}" for path in paths}
        templates["src/device.h"] = f"device_{self.backend}.h"
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("files")),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        for spell in "array", "braced", "c_type", "dl_type", "quoted", "scalar_sizes":
            environment.filters[spell] = getattr(literals, spell)
        return {
            path: environment.get_template(f"{file}.j2").render(self._variables, **variables)
            for path, file in templates.items()
        }


def _backend_variables(target: Target) -> dict[str, Any]:
    """Return the templates' variables. Only numbers and plain words of the target reach them."""
    if target.kind.attribute("backend") != "llvm":
        capability = target.compute_capability
        return {"capability": capability if capability >= _OLDEST_CAPABILITY else 0}
    for option in (processor_options := clang.processor_options(target)):
        if not re.fullmatch(r"[\w.=+-]+", option, re.ASCII):
            raise Error(f"the target's processor must be named in plain words, not {option!r}")
    return {
        "processor_options": processor_options,
        "kernel_options": unit.OPTIONS,
        "oldest_clang": clang.OLDEST,
    }


def _write(files: Mapping[str, Iterable[Any]], folder: Path, inputs: Sequence[Path]) -> None:
    try:
        real = overwriting.real_path(folder)
        is_export = _is_an_export(real)
        for path, pieces in files.items():
            overwriting.require_no_input(folder / path, inputs)
            # An export makes no links, so whatever one leads to is the user's.
            if not is_export or overwriting.real_path(real / path) != real / path:
                overwriting.require_kind(folder / path, "from an export", lambda _: False)
            elif isinstance(pieces, WeightsFile):  # Other frameworks name theirs alike.
                overwriting.require_kind(folder / path, "from an export", WeightsFile.is_at)
        for path, pieces in files.items():
            (real / path).parent.mkdir(parents=True, exist_ok=True)
            (real / path).unlink(missing_ok=True)  # A hard link to the old file keeps its data.
            with (real / path).open("wb") as file:
                file.writelines(pieces)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from None


def _is_an_export(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return "autotune_export" in json.loads((folder / _MANIFEST).read_bytes())
    return False


def numbered(operators: Iterable[str]) -> list[str]:
    """Name each program after its operator, with a number if that operator has several."""
    listed = list(operators)
    return [
        f"{operator}_{listed[:place].count(operator)}" if listed.count(operator) > 1 else operator
        for place, operator in enumerate(listed)
    ]
