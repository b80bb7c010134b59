"""The dashboard is one page, which needs no server and no network."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import jinja2

from autotune import overwriting
from autotune.bench import wording
from autotune.dashboard import accounts, causes, charts
from autotune.dashboard.devices import SILENCE
from autotune.dashboard.overview import Overview
from autotune.dashboard.trend import RUNS_TO_JUDGE
from autotune.dashboard.tuning_curves import Searches
from autotune.errors import Error
from autotune.records import Record

_SIGNATURE = b'<meta name="generator" content="autotune">'


def write_site(
    overview: Overview, records: Iterable[Record], folder: Path, duration: Callable[[float], str]
) -> Path:
    """Write the site's two files, and leave any others alone. `duration` formats a time."""
    page, text = folder / "index.html", _page(overview, records, duration)
    try:
        overwriting.require_kind(page, "a dashboard", lambda old: _SIGNATURE in old.read_bytes())
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".nojekyll").open("a").close()  # GitHub Pages then serves the files as they are
        page.write_text(text, "utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write the site to {folder}: {error.strerror}") from None
    return page


def _page(overview: Overview, records: Iterable[Record], duration: Callable[[float], str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.dashboard", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    runs = overview.history.runs
    environment.globals.update(
        accounts=accounts,
        causes=causes,
        charts=charts,
        wording=wording,
        duration=duration,
        log2=math.log2,
        overview=overview,
        searches=Searches(records),
        run_numbers={id(run): number for number, run in enumerate(runs)},
        run_labels=[(wording.moment(run.started), run.commit, run.device.driver) for run in runs],
        runs_to_judge=RUNS_TO_JUDGE,
        silence=SILENCE,
    )
    return environment.get_template("index.html.j2").render()
