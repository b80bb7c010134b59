"""These tiny models have the inputs and outputs of MiniLM, SmolLM2 and Whisper's merged decoder."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

VOCABULARY, _WIDTH = 48, 16
_OWN, _CROSS = "0.decoder.key", "0.encoder.key"
OUTPUTS = {
    "decoder": ["logits", "present.0.key"],
    "merged": ["logits", f"present.{_OWN}", f"present.{_CROSS}"],
}

_ENCODER = """(int64[batch, length] input_ids, int64[batch, length] attention_mask,
    int64[batch, length] token_type_ids) => (float[batch, length, 48] y) {
    ids = Add(input_ids, token_type_ids)  rows = Mul(ids, attention_mask)
    x = Gather(table, rows)  normed = LayerNormalization(x, scale)  y = MatMul(normed, head)
}"""


def _attention(out, queries, keys):
    return f"""{out}_t = Transpose <perm = [0, 1, 3, 2]> ({keys})
    {out}_s = MatMul({queries}, {out}_t)  {out}_p = Softmax({out}_s)
    {out} = MatMul({out}_p, {keys})"""


_DECODER = f"""(int64[batch, new] input_ids, int64[batch, total] attention_mask,
    int64[batch, new] position_ids, float[batch, 1, past, 16] "past_key_values.0.key")
    => (float[batch, new, 48] logits, float[batch, 1, all, 16] "present.0.key") {{
    words = Gather(table, input_ids)  places = Gather(table, position_ids)  x = Add(words, places)
    q = Unsqueeze(x, one)  "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", q)
    {_attention("a", "q", '"present.0.key"')}
    flat = Squeeze(a, one)  logits = MatMul(flat, head)
}}"""

# As in the published file, the branch with a cache returns no keys for cross-attention.
_MERGED = f"""(int64[batch, new] input_ids, float[batch, frames, 16] encoder_hidden_states,
    float[batch, 1, past, 16] "past_key_values.{_OWN}",
    float[batch, 1, kept, 16] "past_key_values.{_CROSS}", bool[1] use_cache_branch)
    => (float[batch, new, 48] logits, float[batch, 1, all, 16] "present.{_OWN}",
    float[some, 1, crossed, 16] "present.{_CROSS}") {{
    x = Gather(table, input_ids)  q = Unsqueeze(x, one)
    mixed, "present.{_OWN}", "present.{_CROSS}" = If(use_cache_branch) <
        then_branch = cached () => (float[] sum1, float[] own1, float[] cross1) {{
            own1 = Concat <axis = 2> ("past_key_values.{_OWN}", q)
            {_attention("a1", "q", "own1")}
            {_attention("b1", "q", f'"past_key_values.{_CROSS}"')}
            sum1 = Add(a1, b1)
            cross1 = Constant <value = float[0, 1, 1, 16] {{}}> ()
        }},
        else_branch = first () => (float[] sum2, float[] own2, float[] cross2) {{
            own2 = Identity(q)  frames = MatMul(encoder_hidden_states, square)
            cross2 = Unsqueeze(frames, one)
            {_attention("a2", "q", "own2")}
            {_attention("b2", "q", "cross2")}
            sum2 = Add(a2, b2)
        }}
    >
    flat = Squeeze(mixed, one)  logits = MatMul(flat, head)
}}""".replace("float[] ", "float[?, 1, ?, 16] ")


def saved(form, folder):
    """Write the "encoder", the "decoder" or the "merged" decoder, and return its path."""
    text = {"encoder": _ENCODER, "decoder": _DECODER, "merged": _MERGED}[form]
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {form} {text}')
    random = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, _WIDTH), "head": (_WIDTH, VOCABULARY)}
    shapes |= {"square": (_WIDTH, _WIDTH), "scale": (_WIDTH,)}
    weights = {name: random.standard_normal(each, np.float32) / 3 for name, each in shapes.items()}
    for name, array in (weights | {"one": np.array([1])}).items():
        if name in text:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path := folder / f"{form}.onnx")
    return path
