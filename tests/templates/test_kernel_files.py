"""The layout of the files under kernels/, and of the source that they render."""

import re
from itertools import pairwise

import pytest

from autotune.paths import KERNELS
from autotune.templates.wrapping import wrapped

FILES = sorted(file for file in KERNELS.rglob("*") if file.is_file())


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(KERNELS)))
def test_a_file_has_120_columns_and_indents_its_blocks_by_four(file):
    lines = file.read_text().splitlines()
    assert [line for line in lines if len(line) > 120 or "\t" in line] == []
    code = [line for line in lines if line.strip() and not re.match(r" *(\{[%#]|#)", line)]
    first_in_block = [line for before, line in pairwise(code) if before.endswith(" {")]
    assert [line for line in first_in_block if (len(line) - len(line.lstrip())) % 4] == []


def test_a_long_last_line_of_a_macro_stays_in_the_macro():
    *lines, last = wrapped("#define SUM \\\n    " + " + ".join(["term"] * 40)).splitlines()
    assert len(lines) > 1 and all(line.endswith("\\") for line in lines)
    assert last.endswith("term")


def test_wrapping_changes_only_white_space():
    source = "\n\nint a = b * 1 + 0;\n\n\n\n" + "x = " + " + ".join(["term"] * 40) + ";  // why\n"
    assert wrapped(source).split() == source.split()
    assert wrapped(source).startswith("int a = b * 1 + 0;\n\nx = term")
