"""A graph with Dynamo's symbols is compiled once, and agrees with PyTorch at every size."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.extent import NeedsSize, is_symbolic
from autotune.graph import linking, nodes
from autotune.torch.backend import captured
from tests.torch.compiled import agrees, varied

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_dynamo")]

LENGTHS = [7, 2, 3, 31, 67, *random.Random(0).sample(range(4, 130), 3)]


@pytest.fixture
def executors(monkeypatch):
    """This lists each schedule that is compiled."""
    made, executor = [], linking.Executor

    def noted(*arguments):
        made.append(executor(*arguments))
        return made[-1]

    monkeypatch.setattr(linking, "Executor", noted)
    return made


@pytest.fixture
def needy_relu(monkeypatch):
    """Relu stands for any operator whose kernel takes no symbols."""
    lowering = nodes.LOWERINGS["Relu"]

    def needy(builder, node, x):
        if is_symbolic(x):
            raise NeedsSize("it needs numbers")
        return lowering(builder, node, x)

    monkeypatch.setitem(nodes.LOWERINGS, "Relu", needy)


def dynamic(function):
    return torch.compile(function, backend="autotune", dynamic=True)


def notices(caplog):
    ours = (each.message for each in caplog.records if each.name == "autotune")
    return [each for each in ours if "untuned" not in each]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 32), nn.Embedding(300, 32)
        self.norm, self.mix, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 9)

    def forward(self, ids, keys, values):
        (batch, length), past = ids.shape, keys.shape[2]
        x = self.words(ids) + self.places(torch.arange(past, past + length))
        heads = self.mix(self.norm(x)).view(batch, length, 6, 16).transpose(1, 2)
        query, key, value = heads.split(2, 1)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        seen = torch.ones(length, past + length, dtype=torch.bool).tril(past)
        attended = F.scaled_dot_product_attention(query, keys, values, seen)
        x = x + attended.transpose(1, 2).reshape(x.shape)
        return self.head(x[:, -1]), keys, values


def test_a_decoder_is_compiled_for_no_new_length_and_packs_its_weights_once(executors, caplog):
    fast = torch.compile(model := varied(Decoder()), backend="autotune")

    def step(length, past):
        inputs = [torch.randint(9, (1, length)), *(torch.randn(1, 2, past, 16) for _ in "kv")]
        for tensor, axis in zip(inputs, (1, 2, 2), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        found = agrees(fast, model, *inputs)
        assert not notices(caplog)
        assert found.schedules == 1 and all(name.startswith("embedding") for name in found.left)
        return found

    for length, past in zip(LENGTHS, reversed(LENGTHS), strict=True):
        found = step(length, past)
        assert (length, 96) in [each.output.shape for each in found.workloads]
    assert len(executors) == 1
    for past in LENGTHS:  # Dynamo makes another graph for a size of 1.
        step(1, past)
    first, second = ({e._buffers[n] for n in e.schedule.constants} for e in executors)
    assert len(second & first) >= 4


def test_sizes_that_were_equal_by_chance_cost_one_more_compile(executors, caplog):
    def attend(query, key, value, other):
        return F.scaled_dot_product_attention(query, key, value), other + 1

    fast = torch.compile(attend, backend="autotune")
    for keys, others in (5, 5), (7, 7), (5, 3), (13, 31), (2, 2):
        inputs = [torch.randn(1, 1, n, 8) for n in (1, keys, keys, others)]
        for tensor in inputs[1:]:
            torch._dynamo.mark_dynamic(tensor, 2)
        agrees(fast, attend, *inputs)
        assert len(executors) == (1 if keys == others != 2 else 2)
    assert not notices(caplog)


def test_sizes_as_arguments_and_in_arithmetic(executors, caplog):
    def mixed(x, n):
        rows = len(x)
        written = x.clone()
        written[1:, :2] = x[:-1, 2:4]
        return (
            x.view(2 * rows, 3) / rows + torch.full((1,), n),
            x[2::2, 1] * torch.arange(2, rows, 2),
            x[-3:] + x[rows // 2] + x.new_ones(6).expand(n, 6)[n - 1],
            torch.cat([x[: rows // 2], -x]).T.repeat(1, 2) > n,
            x.roll(1, 0) * rows**-0.5,
            written,
            (-x).cumsum(0).view(rows, 2, 3),
        )

    fast = dynamic(mixed)
    found = agrees(fast, mixed, torch.randn(11, 6), 4)
    assert {name.split()[0] for name in found.left} <= {"cumsum", "pow", "convert_element_type"}
    count = len(executors)
    for rows, n in zip([5, 13, 32, 67], LENGTHS, strict=False):
        agrees(fast, mixed, torch.randn(rows, 6), n)
    assert len(executors) == count and not notices(caplog)


def test_inputs_with_symbolic_strides_and_results_with_pytorchs(executors):
    def scaled(x, y):
        return x * 2, y + 1

    fast = dynamic(scaled)
    for n in LENGTHS:
        x, y = torch.randn(n + 200, n).T, torch.randn(n, 2 * n + 300)[:, : n + 1]
        assert not agrees(fast, scaled, x, y).left
    assert len(executors) == 1


def test_a_changing_size_becomes_a_symbol_and_1_and_0_stay_right(executors):
    model = nn.Linear(4, 4).eval()
    fast = torch.compile(model, backend="autotune")
    for rows in *LENGTHS, 1:
        assert agrees(fast, model, torch.randn(rows, 4)).schedules == 1
    assert len(executors) == 3
    assert "empty" in str(agrees(fast, model, torch.randn(0, 4)))
    model.weight.data[0, 0] += 1
    for rows in 1, 2, 67:
        agrees(fast, model, torch.randn(rows, 4))


def test_a_negative_argument_gets_a_compile_of_its_own(caplog):
    def shifted(x, n):
        return x + n

    fast = dynamic(shifted)
    for n in 3, -4, 0, 5, -2:
        assert agrees(fast, shifted, torch.ones(2), n).schedules == 1
    assert "negative" in "".join(notices(caplog))


@pytest.mark.usefixtures("needy_relu")
def test_an_operator_that_needs_sizes_is_named_once_and_so_is_giving_up(monkeypatch, caplog):
    monkeypatch.setattr(captured, "MOST_SIZES", 2)
    captured._warn_once.cache_clear()
    fast = dynamic(model := nn.Sequential(nn.ReLU()))
    assert [agrees(fast, model, torch.randn(n)).schedules for n in (2, 3, 5, 7, 2)] == [
        1,
        1,
        0,
        0,
        1,
    ]
    each_size, giving_up = notices(caplog)
    assert "for each new size, because of relu in 0" in each_size
    assert "PyTorch runs a graph" in giving_up and "other sizes" in giving_up


@pytest.mark.usefixtures("needy_relu")
def test_a_ready_size_does_not_wait_for_another_threads_compile(monkeypatch):
    fast = dynamic(lambda x: x.relu())
    fast(ready := torch.randn(2))
    compiling, released, executor = threading.Event(), threading.Event(), linking.Executor

    def held(*arguments):
        compiling.set()
        assert released.wait(60)
        return executor(*arguments)

    monkeypatch.setattr(linking, "Executor", held)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(fast, new := torch.randn(3))
        assert compiling.wait(60)
        assert torch.equal(fast(ready), ready.relu())
        released.set()
        assert torch.equal(other.result(), new.relu())
