"""Several benchmarks share these flags, this line of progress and these photographs."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from autotune.bench import wording
from autotune.bench.repeats import RUNS
from autotune.bench.timing import ROUNDS
from autotune.cli.output import tell

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def add_repeat_flags(parser):
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of each run")
    parser.add_argument("--runs", type=int, default=RUNS, help="of which the median is taken")


def tell_result(result):
    """Print a benchmark's ratio or its error. One that was checked but not timed "agrees"."""
    outcome = wording.rounded_ratio(result.ratio) if result.samples else "agrees"
    tell(f"{result.name}: {result.error or outcome}")
    for peer, error in result.peer_errors.items():
        tell(f"warning: {peer} is left out: {error}")


def photograph(name, size=224):
    """Return one of scikit-image's photographs as RGB bytes, and as an ImageNet model's input."""
    from PIL import Image, ImageOps

    path = Path(find_spec("skimage").origin).parent / "data" / name
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (size, size)))
    normalized = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return pixels, normalized.astype(np.float32).transpose(2, 0, 1)[None]


class Photographs:
    """ONNX Runtime's quantizer reads these to calibrate a classifier."""

    NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")

    def __init__(self):
        self._feeds = ({"image": photograph(name)[1]} for name in self.NAMES)

    def get_next(self):
        return next(self._feeds, None)
