"""Piper speaks a sentence and Whisper transcribes it, both through `autotune.compile`.

    pip install '.[networks]' scipy
    python benchmarks/speech.py --out sentence.wav

Piper's sound must agree with ONNX Runtime's, and Whisper must hear the words that were spoken.
"""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from scipy.io import wavfile
from scipy.signal import resample_poly

import autotune
from autotune.cli.output import show

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "Xenova/whisper-tiny"
SENTENCE = "The quick brown fox jumps over the lazy dog."
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ."  # noqa: RUF001
PIPER_RATE, WHISPER_RATE = 22050, 16000
PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
LAYERS, HEADS, HEAD_SIZE, MOST_TOKENS = 4, 6, 64, 40
TOLERANCE = 1e-3


def with_onnx_runtime(path):
    """Return a function from a file's inputs to its outputs, both by name."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def with_autotune(path, target):
    model = autotune.compile(path, target)

    def run(inputs):
        outputs = model(**inputs)
        several = outputs if isinstance(outputs, tuple) else (outputs,)
        return dict(zip(model.outputs, several, strict=True))

    return run


def piper_inputs():
    """Piper takes a blank after each phoneme. With its noise scales at 0, it is deterministic."""
    settings = Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text(encoding="utf-8")
    table = json.loads(settings)["phoneme_id_map"]
    ids = [number for symbol in "_".join(f"^{PHONEMES}$") for number in table[symbol]]
    scales = np.array([0, 1, 0], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def spoken(opened):
    return opened(hf_hub_download(*PIPER))(piper_inputs())["output"].ravel()


def encoder_inputs(sound):
    from transformers import WhisperFeatureExtractor

    resampled = resample_poly(sound, WHISPER_RATE, PIPER_RATE)
    features = WhisperFeatureExtractor()(resampled, sampling_rate=WHISPER_RATE, return_tensors="np")
    return {"input_features": features["input_features"]}


def whisper_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(WHISPER, "tokenizer.json"))


def decoder_steps(sound, opened):
    """Decode greedily, and yield each step's inputs with the token that it gave."""
    encode = opened(hf_hub_download(WHISPER, "onnx/encoder_model.onnx"))
    decode = opened(hf_hub_download(WHISPER, "onnx/decoder_model_merged.onnx"))
    token_id = whisper_tokenizer().token_to_id
    caches = [
        f"{layer}.{side}.{part}"
        for layer in range(LAYERS)
        for side in ("decoder", "encoder")
        for part in ("key", "value")
    ]
    empty = np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)
    inputs = {
        "input_ids": np.array([[token_id(token) for token in PROMPT]]),
        "encoder_hidden_states": encode(encoder_inputs(sound))["last_hidden_state"],
        "use_cache_branch": np.array([False]),
    } | {f"past_key_values.{cache}": empty for cache in caches}
    for step in range(MOST_TOKENS):
        outputs = decode(inputs)
        token = int(outputs["logits"][0, -1].argmax())
        if token == token_id("<|endoftext|>"):
            return
        yield inputs, token
        # Only the first step computes the keys and values of the encoder's states.
        fresh = [cache for cache in caches if step == 0 or "decoder" in cache]
        inputs = inputs | {"input_ids": np.array([[token]]), "use_cache_branch": np.array([True])}
        inputs |= {f"past_key_values.{cache}": outputs[f"present.{cache}"] for cache in fresh}


def words(text):
    return re.findall(r"\w+", text.lower())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--out", type=Path, metavar="FILE.wav", help="keep Piper's sound")
    flags = parser.parse_args()
    ours = partial(with_autotune, target=flags.target)
    sound, expected = spoken(ours), spoken(with_onnx_runtime)
    error = np.inf
    if sound.shape == expected.shape:
        error = np.abs(sound - expected).max() / np.abs(expected).max()
    show(f"Piper spoke for {sound.size / PIPER_RATE:.1f} s: {SENTENCE}")
    show(f"Its error against ONNX Runtime is {error:.1e} (at most {TOLERANCE})")
    if flags.out:
        wavfile.write(flags.out, PIPER_RATE, sound)
    heard = whisper_tokenizer().decode([token for _, token in decoder_steps(sound, ours)])
    show(f"Whisper heard: {heard.strip()}")
    return int(not (error <= TOLERANCE and words(heard) == words(SENTENCE)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except autotune.Error as error:
        sys.exit(f"error: {error}")
