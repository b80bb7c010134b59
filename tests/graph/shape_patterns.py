"""Patterns that compute with a tensor's own sizes, as exporters write them for dynamic shapes."""

import numpy as np

ENDLESS = 2**63 - 1


def size(g, x, axis):
    """Return one size as a tensor of shape (1,), perhaps after some arithmetic."""
    length = g.node("Gather", g.node("Shape", x), [axis])
    for _ in range(g.pick(0, 0, 1, 2)):
        kind = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        if g.opset >= 12 or kind not in ("Min", "Max"):
            length = g.node(kind, length, [g.pick(1, 2, 2, 3)])
    return length


def _axis(g, x):
    return g.random.randrange(len(g.shape(x)))


def _spread(g, x, axis, values):
    """Add a row of numbers to x along an axis."""
    shape = [-1, *[1] * (len(g.shape(x)) - 1 - axis)]
    return g.node("Add", x, g.node("Reshape", g.node("Cast", values, to=1), shape))


def sliced(g, x):
    def bound(*constants):
        computed = g.chance(0.5) and size(g, x, axis if g.chance(0.8) else _axis(g, x))
        if computed and g.chance(0.25):
            return g.node("Neg", computed)
        return computed or [g.pick(*constants)]

    axis = _axis(g, x)
    if g.chance(0.15):
        return g.node("Slice", x, [g.pick(-1, ENDLESS)], [-ENDLESS], [axis], [g.pick(-1, -2)])
    ends = bound(0, 0, 0, 1, 2, -1, -3), bound(ENDLESS, ENDLESS, ENDLESS, 1, 4, -1, -2)
    cut = g.node("Slice", x, *ends, [axis], [g.pick(1, 1, 2, 3)])
    return cut if min(g.shape(cut)) else x


def positions(g, x):
    axis, step = _axis(g, x), g.pick(1, 1, 2, -1)
    length = g.node("Gather", g.node("Shape", x), axis)
    start = g.node("Reshape", size(g, x, _axis(g, x)), np.zeros(0, np.int64))
    end = g.node("Add", start, g.node("Mul", length, step))
    return _spread(g, x, axis, g.node("Range", start, end, step))


def table_rows(g, x):
    axis = _axis(g, x)
    length = g.node("Gather", g.node("Shape", x), [axis])
    return _spread(g, x, axis, g.node("Slice", g.normal(g.shape(x)[axis] + 2), [0], length))


def size_as_data(g, x):
    return g.node("Mul", x, g.node("Cast", size(g, x, _axis(g, x)), to=1))


def regrouped(g, x):
    first = g.pick([0], [-1], g.node("Gather", g.node("Shape", x), [0]))
    if first == [-1]:
        last = g.node("Gather", g.node("Shape", x), [-1])
        shape = g.node("Concat", first, last, axis=0)
    else:
        shape = g.node("Concat", first, [-1], axis=0)
    flat = g.node("Softmax", g.node("Reshape", x, shape), axis=1)
    return g.node("Add", g.node("Reshape", flat, g.node("Shape", x)), x)


def joined(g, x):
    axis = _axis(g, x)
    other = g.pick(x, g.node("Neg", x), g.node("Slice", x, [0], [1], [axis]))
    return g.node("Concat", *g.pick((x, other), (other, x)), axis=axis)


def masked(g, x):
    if g.opset < 14:
        return x
    ones = g.node("Expand", 1.0, g.node("Slice", g.node("Shape", x), [-2], [ENDLESS]))
    shift = g.node("Reshape", size(g, x, 0), np.zeros(0, np.int64)) if g.chance(0.4) else 0
    return g.node("Mul", x, g.node("Trilu", ones, shift, upper=g.pick(0, 1)))


def padded(g, x):
    rank, axis = len(g.shape(x)), _axis(g, x)
    mode = g.pick("constant", "edge", "reflect" if g.shape(x)[axis] > 2 else "edge")
    pads = [g.pick(0, 1, 2) * (n % rank == axis) for n in range(2 * rank)]
    return g.node("Pad", x, pads, mode=mode)


def counted(g, x):
    axis, flags = _axis(g, x), {"exclusive": g.pick(0, 1), "reverse": g.pick(0, 1)}
    signs = g.node("Cast", g.node("Greater", x, 0.0), to=7)
    return g.node("Add", x, g.node("Cast", g.node("CumSum", signs, axis, **flags), to=1))


def picked(g, x):
    axis = _axis(g, x)
    return g.node("Sub", x, g.node("Gather", x, [g.pick(0, -1)], axis=axis))


def multiplied(g, x):
    order = [*range(len(g.shape(x)) - 2), len(g.shape(x)) - 1, len(g.shape(x)) - 2]
    return g.node("MatMul", g.node("Tanh", x), g.node("Transpose", x, perm=order))


ALL = [sliced, sliced, sliced, positions, table_rows, size_as_data, regrouped, joined, masked]
ALL += [padded, counted, picked, multiplied]
