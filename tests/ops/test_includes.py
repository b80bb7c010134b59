import shutil
import subprocess
from pathlib import Path
from random import Random

import pytest

from autotune import Error
from autotune.ops.user.includes import Includer
from tests.kernels import scale
from tests.support import require


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.h").write_text(text)


def random_header(random, number, guard):
    """Any header may include any other, but one without a guard only those after it."""
    lines = []
    for _ in range(3):
        other = random.randrange(0 if guard else number + 1, 7)
        include = f'#include "h{other}.h" // a /* comment'
        lines += random.choice(
            [
                [include],
                [
                    f"#if {random.randrange(2)}",
                    include,
                    "#else",
                    f"else_{number} __LINE__",
                    "#endif",
                ],
                ["/*", f'#include "h{other}.h"', "*/"],
            ]
        )
        lines.append(f"h{number} __LINE__")
    opening = {"once": ["#pragma once"], "ifndef": [f"#ifndef H{number}", f"#define H{number}"]}
    return "\n".join([*opening.get(guard, []), *lines, *["#endif"] * (guard == "ifndef"), ""])


@pytest.mark.parametrize("seed", range(12))
def test_the_text_means_what_a_preprocessor_makes_of_the_files(tmp_path, seed):
    require(shutil.which("cpp"), "cpp")
    random = Random(seed)
    for number in range(6):
        guard = random.choice(["once", "ifndef", "ifndef", None][: 3 + (number > 3)])
        write(tmp_path, **{f"h{number}": random_header(random, number, guard)})
    write(tmp_path, h6="last")
    source = '#include "h0.h"\n__LINE__\n#include "h3.h"\n__LINE__\n'

    def words(text, *flags):
        command = ["cpp", "-P", "-nostdinc", *flags]
        return subprocess.check_output(command, input=text, text=True).split()

    expanded = Includer([], []).expanded(source, "main", tmp_path)
    assert words(expanded) == words(source, f"-I{tmp_path}")


def test_where_headers_are_found(tmp_path, monkeypatch):
    write(tmp_path / "src", main='#include "a.h"\n#include <b.h>\n#include <math.h>', a="beside")
    write(tmp_path / "lib", a="shadowed", b='#include "c.h"\n#include "d.h"', c="nested")
    write(tmp_path, d="working")
    monkeypatch.chdir(tmp_path)
    for folders in {"include_dirs": "lib"}, {"options": "-I lib"}:
        text = scale(source=Path("src/main.h"), **folders).text
        code = [line for line in text.splitlines() if line and not line.startswith("#line")]
        assert code == ["beside", "nested", "working", "#include <math.h>"]
        assert str(tmp_path) not in text  # or records would not move between machines


@pytest.mark.parametrize(
    "saved",
    [b"\xef\xbb\xbf#define A 1\r\n", b"#define A 1 // caf\xe9", b"#define A 1\r#define B\r"],
)
def test_a_header_as_people_save_it(tmp_path, saved):
    (tmp_path / "a.h").write_bytes(saved)
    lines = scale(source='#include "a.h"', include_dirs=tmp_path).text.split("\n")
    assert lines[1].partition(" //")[0] == "#define A 1"


def test_what_cannot_be_included_is_refused_at_once(tmp_path):
    write(tmp_path, loop='#include "loop.h"\n' * 2)
    (tmp_path / "wide.h").write_text("#define A", "utf-16")
    for name, cause in ("loop", "includes itself"), ("wide", "save it as UTF-8"):
        with pytest.raises(Error, match=cause):
            scale(source=f'#include "{name}.h"', include_dirs=tmp_path)
