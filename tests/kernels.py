"""Small user kernels, which compile quickly and can be made to misbehave."""

from autotune import ops

SCALE = """
__kernel void scale(__global const float *x, __global float *y) {
    const int i = get_global_id(0) * V;
    for (int v = 0; v < V; v++) y[i + v] = 2 * x[i + v];
    FAULT
}
"""

UNRULY = """
#if MODE == 1
    this is not C
#elif MODE == 2
    if (i == 0) y[0] = 0;
#elif MODE == 3
    if (i == 0) y[1024] = 2 * x[1024];
#elif MODE == 4
    y[(long)1 << 44] = 1;
#elif MODE == 5
    while (((volatile __global const float *)x)[0] != 1e30f) y[0] += 1;
#elif MODE == 6
    if (i == 0) ((__global float *)x)[1] = 7;
#endif
"""


def scale(knobs=None, fault="", **options):
    arguments = {
        "name": "scale",
        "source": SCALE.replace("FAULT", fault),
        "inputs": {"x": ((1024,), "float32")},
        "output": ((1024,), "float32"),
        "knobs": knobs or {"V": [1, 2, 4]},
        "reference": lambda x: 2 * x,
        "launch": lambda knobs: ((1024 // knobs["V"] // 16,), (16,)),
    }
    return ops.custom(**arguments | options)


def unruly(*modes):
    return scale({"V": [1], "MODE": list(modes)}, UNRULY)
