from pathlib import Path

from tests import cuda_standin


def test_the_backend_on_the_standin():
    cases = Path(__file__).with_name("cuda_cases.py")
    result = cuda_standin.python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not result.stderr  # such as pycuda's complaints as the process ends
