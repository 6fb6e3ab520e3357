"""The benchmarks' rivals get the attention that they are promised, and the right values with it."""

import pytest

from benchmarks import attention, inductor_private
from benchmarks.bench import Bench
from benchmarks.contenders import EAGER, HAND_WRITTEN, Contender
from benchmarks.workloads import Workload, prepare
from tests.support import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.sweep]

BENCH = Bench(gpu=True)
PREFILL, RAGGED, PADDED = Workload("llama", 1, 16), Workload("llama", 2, 13, 3, 4), Workload("bert", 2, 16, shortest=4)


def values(workload, name, widen=False):
    model, inputs = prepare(BENCH, workload, layers=1)
    return Contender(BENCH, workload, model.float() if widen else model, inputs, name).values()


@pytest.mark.parametrize(
    ("workload", "kernel"), [(PREFILL, "flash"), (RAGGED, "efficient"), (RAGGED, "flex"), (PADDED, "flex")], ids=str
)
def test_a_rival_calls_its_fastest_attention_and_keeps_its_cuda_graphs(monkeypatch, workload, kernel):
    def trial(name, *args, stock=attention._trial):
        stock(name, *args)()
        return name

    monkeypatch.setattr(attention, "_trial", trial)
    monkeypatch.setattr(Bench, "kernel_ms", lambda self, name: float(name != kernel))
    skips = inductor_private.cuda_graph_skips()
    with inductor_private.generated_code() as modules:
        actual = values(workload, "reduce-overhead")
    attention.require_called(kernel, modules[-1])
    assert inductor_private.cuda_graph_skips() == skips
    assert_same(actual, values(workload, EAGER), values(workload, EAGER, widen=True))


def test_the_hand_written_decoder_gives_the_models_logits():
    workload = Workload("llama", 1, 5, 3)
    assert_same(values(workload, HAND_WRITTEN), values(workload, EAGER), values(workload, EAGER, widen=True))
