"""Traffic is a sequence of calls whose sizes change: a stream of sentences, or decoding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.bench.zoo import Network
from autotune.runtime.signature import Signature
from autotune.tensor import Array

Feed = dict[str, Array]
# A session is an open model. What it returns need only last until the call after the next.
Session = Callable[[Feed], Sequence[Array]]

_LARGEST_BATCH = 8
_SHORTEST, _MEDIAN_LENGTH, _LONGEST = 5, 20, 120
_LENGTH_SPREAD = 0.6  # This is the standard deviation of a length's logarithm.
_AUDIO_FRAMES = 1500  # Whisper's encoder makes this many of 30 seconds.
_PAST, _PRESENT = "past_key_values.", "present."


@dataclass(frozen=True, kw_only=True)
class SentenceStream(Network):
    """An encoder gets batches of sentences, each padded to its longest."""

    vocabulary: int
    calls: int = 200

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"calls": self.calls}

    def feeds(self) -> list[Feed]:
        random, feeds = np.random.default_rng(0), []
        for batch in random.integers(1, _LARGEST_BATCH, self.calls, endpoint=True):
            drawn = random.lognormal(np.log(_MEDIAN_LENGTH), _LENGTH_SPREAD, (batch, 1))
            lengths = drawn.round().clip(_SHORTEST, _LONGEST)
            mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
            ids = random.integers(1, self.vocabulary, mask.shape) * mask
            kinds = np.zeros_like(mask)
            feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": kinds})
        return feeds


@dataclass(frozen=True, kw_only=True)
class Decoding(Network):
    """A decoder reads a prompt of `context` tokens from an empty past, and then makes `tokens`."""

    vocabulary: int
    context: int
    tokens: int = 30

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"context": self.context, "tokens": self.tokens}


class DecoderLoop:
    """This makes the calls of a decoder whose inputs have the names that Optimum gives them."""

    def __init__(self, decoding: Decoding, signature: Signature, outputs: Sequence[str]) -> None:
        random, shapes = np.random.default_rng(0), signature.shapes
        self._inputs, self._context = list(shapes), decoding.context
        self._pasts = {
            name: list(outputs).index(name.replace(_PAST, _PRESENT))
            for name in shapes
            if name.startswith(_PAST)
        }
        # Only the first call computes the keys and values of cross-attention.
        self._growing = {name: n for name, n in self._pasts.items() if ".encoder." not in name}
        fixed: Feed = {}
        for name, shape in shapes.items():
            assert shape is not None
            if name in self._pasts:
                fixed[name] = np.empty((1, shape[1], 0, shape[3]), np.float32)
            elif name == "encoder_hidden_states":
                fixed[name] = random.standard_normal((1, _AUDIO_FRAMES, shape[2]), np.float32)
        prompt = random.integers(decoding.vocabulary, size=(1, decoding.context))
        self._first = self._feed(fixed, prompt, 0)

    def prompt(self, ids: Array) -> Feed:
        """Return the inputs of a first call on these tokens."""
        return self._feed(self._first, ids, 0)

    def prefill(self, session: Session) -> tuple[Array, Feed]:
        """Return the prompt's last logits, and the inputs of the call after it."""
        outputs = session(self._first)
        logits = outputs[0][:, -1].copy()
        cache = {name: outputs[n].copy() for name, n in self._pasts.items()}
        return logits, self._feed(self._first | cache, _greedy(logits), self._context)

    def steps(
        self, session: Session, feed: Feed, forced: Sequence[Array] = ()
    ) -> Iterator[tuple[Array, Feed]]:
        """Go on from `prefill`, and yield as it returns, for each token.

        `forced` holds another run's logits to choose by, or a near tie would set two runs apart.
        """
        if forced:
            feed = feed | {"input_ids": _greedy(forced[0])}
        made = 0
        while True:
            outputs, made = session(feed), made + 1
            logits = outputs[0][:, -1]
            cache = {name: outputs[n] for name, n in self._growing.items()}
            token = _greedy(forced[made] if forced else logits)
            feed = self._feed(feed | cache, token, self._context + made)
            yield logits, feed

    def _feed(self, others: Mapping[str, Array], ids: Array, past: int) -> Feed:
        total = past + ids.shape[1]
        known = {
            **others,
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
            "use_cache_branch": np.array([past > 0]),
        }
        return {name: known[name] for name in self._inputs}

    def cache(self, feed: Feed) -> Feed:
        return {name: feed[name] for name in self._pasts}


def _greedy(logits: Array) -> Array:
    return np.asarray(logits.argmax(axis=-1, keepdims=True))


_DECODERS = {"SmolLM2-135M": ("smollm2", 49152), "Whisper-tiny": ("whisper_decoder", 51865)}
STREAMS = {"MiniLM-L6 stream": SentenceStream("minilm", vocabulary=30522)}
DECODINGS = {
    f"{label} token after {context}": Decoding(name, vocabulary=vocabulary, context=context)
    for label, (name, vocabulary) in _DECODERS.items()
    for context in (32, 400)
}
