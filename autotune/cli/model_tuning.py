"""What `autotune tune --model` prints."""

from dataclasses import dataclass
from typing import Any

from autotune.cli.model import Shapes
from autotune.cli.output import duration, show, show_table
from autotune.graph.tuning import ModelTuning


@dataclass(frozen=True)
class ModelReport:
    """What was measured inside the running network."""

    tuning: ModelTuning
    sizes: list[Shapes]

    def described(self, key: str) -> dict[str, Any]:
        choice = self.tuning.choices[key]
        kept = {"template": choice.candidate.template, "config": choice.candidate.config}
        return kept | {"seconds": choice.after, "default_seconds": choice.before}

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"shapes": shapes, "seconds_before": before, "seconds": after}
            for shapes, (before, after) in zip(self.sizes, self.tuning.seconds, strict=True)
        ]

    def show(self) -> None:
        search = self.tuning.search
        layers = [(task, self.tuning.choices[key]) for key, task in search.tasks.items()]
        total = sum(task.count * choice.after for task, choice in layers)
        rows = [
            [
                *(str(task.workload).removeprefix("ops."), task.count, len(task.trials)),
                *(duration(choice.before), duration(choice.after)),
                f"{task.count * choice.after / total:.1%}",
            ]
            for task, choice in layers
        ]
        show_table(["layer", "count", "trials", "before", "after", "share"], rows)
        show(f"\nlog    {search.settings.log}")
        for shapes, (before, after) in zip(self.sizes, self.tuning.seconds, strict=True):
            named = " ".join(f"{n}{n and '='}{','.join(map(str, s))}" for n, s in shapes.items())
            times = f"{duration(before)} before, {duration(after)} after"
            gain = (
                "nothing faster was found"
                if before == after
                else f"{before / after:.2f}× the speed"
            )
            show(f"model  {named}{named and ': '}{times}, {gain}")
