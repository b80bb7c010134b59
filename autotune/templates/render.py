"""A plan's source text, from its file under kernels/."""

from functools import cache
from typing import TYPE_CHECKING

from autotune.paths import KERNELS
from autotune.plan import Plan
from autotune.target import Target

if TYPE_CHECKING:
    import jinja2


def render(plan: Plan, target: Target) -> str:
    """Besides the plan's constants, a file sees `target` and `dialect`: cuda, hip or opencl."""
    file = _environment().get_template(plan.file)
    return file.render(plan.constants, target=target, dialect=target.kind.attribute("dialect"))


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNELS),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
