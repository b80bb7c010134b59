"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests import cuda_standin

cuda_standin.install()
