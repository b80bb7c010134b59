"""The whole networks as C libraries for llvm: their speed beside Python's, and two photographs.

    pip install '.[bench]'      # and CMake and a C++ compiler
    python benchmarks/c_library.py
    python benchmarks/c_library.py --network resnet18 --rounds 0    # checks, and no timing
    python benchmarks/c_library.py --any-size       # symbolic dimensions stay open, on both sides

It exits with 1 unless each library agrees with ONNX Runtime and takes at most 1.05 times as long
as Python, and classify.cpp gives each photograph its class and ONNX Runtime's top five.
"""

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import photograph

import autotune
from autotune.bench import timing, zoo
from autotune.bench.peers.onnx_runtime import reference_outputs
from autotune.bench.whole_network import random_inputs
from autotune.cli.output import duration, show
from autotune.devices.llvm import clang
from autotune.measure.mismatch import disagreement
from autotune.measure.turns import time_in_turns

GOAL = 1.05  # the library's time over Python's, at most
NETWORKS = {network.name: network for network in zoo.NETWORKS.values()}
# scikit-image's photographs, and the ImageNet classes that are right for each.
PHOTOGRAPHS = {"chelsea.png": ("a cat", range(281, 286)), "coffee.png": ("espresso", [967])}
CLASSIFY = f"""
add_executable(classify "{Path(__file__).resolve().with_name("classify.cpp")}")
target_link_libraries(classify tuned_model)
"""


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), **options).decode()


def build(network, folder, fixed):
    """Export and build the library, and return its manifest."""
    shapes = [f"--input-shape={name}={','.join(map(str, sizes))}" for name, sizes in fixed.items()]
    flags = ["--target", "llvm", "--out", folder, "--json", *shapes]
    manifest = output_of(sys.executable, "-m", "autotune", "compile", network.file(), *flags)
    with (folder / "CMakeLists.txt").open("a") as file:
        file.write(CLASSIFY)
    compiler = f"-DTUNED_CLANG:STRING={';'.join(clang.find().command)}"  # the one that Python uses
    output_of("cmake", "-S", folder, "-B", folder / "build", compiler)
    output_of("cmake", "--build", folder / "build")
    return json.loads(manifest)


def sample_command(folder, manifest, inputs):
    """Write the inputs, and return the command that runs the sample on them."""
    sizes = {}
    for each in manifest["inputs"]:
        (array := inputs[each["name"]]).tofile(folder / each["file"])
        sizes |= dict(zip(each["shape"], array.shape, strict=True))
    words = (f"{symbol}={sizes[symbol]}" for symbol in manifest["symbols"])
    return [folder / "build/sample", folder, *words]


def result(folder, output):
    listed = folder / f"{output['file']}.shape"
    shape = [*map(int, listed.read_text().split())] if listed.exists() else output["shape"]
    return np.fromfile(folder / output["file"], output["dtype"]).reshape(shape)


def agrees(network, folder, manifest, inputs, sample):
    output_of(*sample)
    outputs = [result(folder, each) for each in manifest["outputs"]]
    fault = disagreement(reference_outputs(network, inputs), outputs)
    show(f"{network.name}: {fault or 'agrees with ONNX Runtime'}")
    return not fault


def classifies(network, folder, name):
    pixels, image = photograph(name)
    top = list(map(int, output_of(folder / "build/classify", input=pixels.tobytes()).split()))
    [[scores]] = reference_outputs(network, {"image": image}).values()
    wanted, (subject, classes) = np.argsort(-scores)[:5].tolist(), PHOTOGRAPHS[name]
    verdict = subject if top[0] in classes else f"NOT {subject}"
    show(f"{network.name}: {name} is {verdict}; top five {top}, and ONNX Runtime's {wanted}")
    return top == wanted and top[0] in classes


def keeps_up(network, fixed, inputs, sample, rounds):
    """Time C and Python in turns, each from inputs to outputs in host memory."""
    model = autotune.compile(network.file(), "llvm", shapes=fixed)
    timer = timing.on_host("", lambda: model(**inputs), None).time

    def in_python():
        return timing.sample(timer, timing.NETWORK_SAMPLING)

    def in_c():
        timing.wait_until_idle()
        whole_call = output_of(*sample).splitlines()[-1]
        return float(whole_call.split()[0]) / 1e3

    python, ours = map(statistics.median, time_in_turns([in_python, in_c], operator.call, rounds))
    verdict = "met" if ours / python <= GOAL else "MISSED"
    times = f"C {duration(ours)}, Python {duration(python)}"
    show(f"{network.name}: {times}, ratio {ours / python:.3f} (at most {GOAL}: {verdict})")
    return ours / python <= GOAL


def checks(network, folder, rounds, is_any_size):
    shapes = dict(network.shapes)
    manifest = build(network, folder, fixed := {} if is_any_size else shapes)
    described = {
        each["name"]: (shapes.get(each["name"], each["shape"]), each["dtype"])
        for each in manifest["inputs"]
    }
    inputs = random_inputs(network, described)
    sample = sample_command(folder, manifest, inputs)
    yield agrees(network, folder, manifest, inputs, sample)
    if network.name == "resnet18":
        yield from (classifies(network, folder, name) for name in PHOTOGRAPHS)
    if rounds:
        yield keeps_up(network, fixed, inputs, sample, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", action="append", choices=NETWORKS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each side takes")
    parser.add_argument("--any-size", action="store_true", help="give no --input-shape")
    flags = parser.parse_args()
    passed = []
    for name in flags.network or NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            passed += checks(NETWORKS[name], Path(folder), flags.rounds, flags.any_size)
    return int(not all(passed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (autotune.Error, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
