#!/usr/bin/env bash
# Run pytest in an AArch64 Python under qemu-user, on x86-64. FOLDER is filled on first use.
# It needs micromamba and Debian's qemu-user, clang-19 and binutils-aarch64-linux-gnu.
set -euo pipefail
folder=$(realpath -m "${1:?usage: .ci/aarch64.sh FOLDER [PYTEST_ARGUMENT...]}")
shift
cd "$(dirname "$0")/.."
sysroot=$folder/aarch64-conda-linux-gnu/sysroot
python=$folder/bin/emulated-python

if [ ! -x "$python" ]; then
  # The host's version, so that pip can compile the packages' bytecode at native speed.
  version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
  micromamba create --quiet --yes --prefix "$folder" --platform linux-aarch64 \
    --channel conda-forge "python=$version" sysroot_linux-aarch64=2.28 libgomp libstdcxx
  python -m pip install --quiet --target "$folder/lib/python$version/site-packages" --upgrade \
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    cloudpickle jinja2 ml-dtypes numpy platformdirs pydantic pyopencl pytest rich threadpoolctl typer

  # qemu looks here first for any file. It would otherwise show the host's processor.
  mkdir -p "$sysroot/proc" "$folder/tools"
  printf 'Features : fp asimd atomics\nCPU implementer : 0x41\nCPU part : 0xd0c\n' >"$sysroot/proc/cpuinfo"

  # The compiler runs natively. It outlines atomics, as it does beside a distribution's libgcc.
  cat >"$folder/tools/clang" <<'SCRIPT'
#!/bin/bash
exec clang-19 --target=aarch64-linux-gnu -moutline-atomics "${@/#-mcpu=native/-mcpu=neoverse-n1}"
SCRIPT
  # Python takes this script for itself, so that its children are emulated too. The processor has
  # sdot and bfmmla, and lacks two extensions that qemu is slow at.
  cat >"$python" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -cpu max,sve=off,pauth=off -L "$sysroot" -0 "$python" "$folder/bin/python$version" "\$@"
SCRIPT
  chmod +x "$folder/tools/clang" "$python"
fi
PATH=$folder/tools:$PATH exec "$python" -m pytest -p no:cacheprovider "$@"
