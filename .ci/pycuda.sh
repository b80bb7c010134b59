#!/usr/bin/env bash
# Install pycuda for PYTHON on a machine with neither the NVIDIA driver nor the CUDA toolkit.
# It has no wheels, so one is built (a few minutes, needs g++) and kept for the next run.
set -euo pipefail
python=${1:?usage: .ci/pycuda.sh PYTHON}
version=2026.1
cache=${XDG_CACHE_HOME:-$HOME/.cache}/autotune-ci/pycuda-$version-$(
  "$python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))'
)

if ! compgen -G "$cache/pycuda-*.whl" >/dev/null; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  "$python" -m pip install --quiet --no-compile --target "$work/tools" \
    'numpy>=2' pybind11 setuptools wheel 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-profiler-api==13.0.*'
  "$python" -m pip download --quiet --no-deps --no-binary pycuda --dest "$work" "pycuda==$version"
  tar -xzf "$work"/pycuda-*.tar.gz -C "$work"

  # The linker needs only the driver's name: its functions are looked up when pycuda is imported.
  gcc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o "$work/libcuda.so"
  cat >"$work/pycuda-$version/siteconf.py" <<CONF
CUDA_ROOT = "$work/tools/nvidia/cu13"
CUDA_ENABLE_CURAND = False
CUDADRV_LIB_DIR = ["$work"]
CXXFLAGS = ["-O0", "-g0", "-w"]
LDFLAGS = ["-s", "-Wl,--no-as-needed,-L$work,-lcuda"]
CONF
  PYTHONPATH=$work/tools "$python" -m pip wheel --quiet --no-deps --no-build-isolation \
    --wheel-dir "$cache" "$work/pycuda-$version"
fi
"$python" -m pip install --quiet "$cache"/pycuda-*.whl
