"""Networks with symbolic dimensions, and running their samples at given sizes."""

import numpy as np

from autotune.measure.mismatch import disagreement
from tests.export.networks import manifest_of
from tests.graph.networks import expected, model

# This would end a string, a comment or a format if it were pasted in.
PAST = 'past*/"%s%n??/\n#error'


def decoder(with_product=True):
    """It is merged: `cached` says whether to use the past. Its table has 9 positions."""
    graph = f"""(int64[batch, length] ids, float[batch, P, 8] past, float[batch, total] mask,
                 bool[1] cached) => (float[batch, length, N] y, float[batch, T, 8] present) {{
        rows = Gather(table, ids)
        shape = Shape <start = 1> (ids)
        places = Slice(positions, zero, shape, zero)
        placed = Add(rows, places)
        y = {"MatMul(placed, w)" if with_product else "Neg(placed)"}
        present = If(cached) <
            then_branch = with_past () => (float[batch, T, 8] masked) {{
                joined = Concat <axis = 1> (past, placed)
                column = Unsqueeze(mask, two)
                masked = Mul(joined, column) }},
            else_branch = without () => (float[batch, T, 8] halved) {{
                halved = Slice(placed, one, far, one, two) }}> }}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "far": 2**63 - 1}
    weights = {name: np.int64([number]) for name, number in numbers.items()}
    proto = model(graph, table=(11, 8), positions=(9, 8), w=(8, 24), **weights)
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = PAST
    return proto


def needs_a_size():
    """Whether the axis is squeezed depends on its size."""
    return model("(float[N, 8] x) => (y) { squeezed = Squeeze(x)  y = Relu(squeezed) }")


def decoder_inputs(batch, length, past, cached):
    random = np.random.default_rng(0)
    return {
        "ids": random.integers(-11, 11, (batch, length)),
        "past": random.standard_normal((batch, past, 8), np.float32),
        "mask": random.standard_normal((batch, past + length), np.float32),
        "cached": np.array([cached]),
    }


def check_sample(run, project, proto, inputs, folder):
    """`run` takes the sample's arguments. Returns the files that it wrote, by tensor."""
    manifest, sizes = manifest_of(project), {}
    folder.mkdir()
    for each in manifest["inputs"]:
        (array := inputs[each["name"]]).tofile(folder / each["file"])
        sizes |= {s: n for s, n in zip(each["shape"], array.shape, strict=True) if s != n}
    run(folder, "--trace", *(f"{symbol}={size}" for symbol, size in sizes.items()))

    def read(each):
        listed = folder / f"{each['file']}.shape"
        shape = [*map(int, listed.read_text().split())] if listed.exists() else each["shape"]
        return np.fromfile(folder / each["file"], each["dtype"]).reshape(shape)

    outputs, wanted = [*map(read, manifest["outputs"])], expected(proto, inputs)
    assert [each.shape for each in outputs] == [each.shape for each in wanted.values()]
    assert disagreement(wanted, outputs) is None
    return {e["name"]: read(e) for e in manifest["stored"] if (folder / e["file"]).exists()}
