"""A small model with something of all that a saved file holds, and ways to look at such a file."""

import json
import zipfile

import numpy as np

MANIFEST = "autotune-model.json"


def lookup():
    """It has symbols, a gather, a packed weight, a switch and a condition on a size."""
    from tests.graph import networks

    graph = """(int64[batch, length] ids, bool[1] bent) => (float[batch, length, 8] y)
    <int64[1] zero = {0}> {
        embedded = Gather(table, ids)
        end = Shape <start = 1> (ids)
        places = Slice(positions, zero, end, zero)
        placed = Add(embedded, places)
        product = MatMul(placed, weight)
        y = If (bent) <
            then_branch = yes () => (float[batch, length, 8] a) { a = Relu(product) },
            else_branch = no () => (float[batch, length, 8] b) { b = Neg(product) }>
    }"""
    return networks.model(graph, **weights())


def weights():
    """Small whole numbers keep every result exact, and depend on no random generator."""
    shapes = {"table": (11, 16), "positions": (20, 16), "weight": (16, 8)}
    return {
        name: (np.arange(np.prod(shape)) ** 2 % 13 - 6).reshape(shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def inputs(batch, length, bent):
    ids = np.arange(batch * length).reshape(batch, length) * 7 % 11
    return {"ids": ids, "bent": np.array([bent])}


def answer(ids, bent):
    table, positions, weight = weights().values()
    product = (table[ids] + positions[: ids.shape[1]]) @ weight
    return np.maximum(product, 0) if bent.item() else -product


def assert_runs(model, sizes=((2, 3), (1, 1), (3, 17), (0, 5), (1, 20))):
    for batch, length in sizes:
        for bent in False, True:
            given = inputs(batch, length, bent)
            np.testing.assert_array_equal(model(**given), answer(**given), strict=True)


def decoder():
    from tests.graph import networks

    graph = """(float[2, n, 4] new, float[2, past, 4] old)
        => (float[2, total, 4] y, float[2, total, 4] present) {
        present = Concat <axis = 1> (old, new)
        y = Neg(present)
    }"""
    return networks.model(graph)


def assert_appends_in_place(model):
    whole = np.arange(40, dtype=np.float32).reshape(2, 5, 4)
    pasts = [whole[:, :0].copy()]
    for n in range(1, 6):
        y, present = model(whole[:, n - 1 : n], pasts[-1])
        assert np.array_equal(present, whole[:, :n]) and np.array_equal(y, -whole[:, :n])
        pasts.append(present)
    assert np.shares_memory(pasts[-2], pasts[-1])


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST))


def rewritten(path, copy, **changes):
    """Copy a saved model, with other entries in its manifest."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        new.writestr(MANIFEST, json.dumps(manifest_of(path) | changes))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    return copy


def with_facts(path, copy, **facts):
    programs = [each | {"facts": each["facts"] | facts} for each in manifest_of(path)["programs"]]
    return rewritten(path, copy, programs=programs)
