"""`optimize` under the other ways to spread a model."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, SplitPoint, pipeline
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import fxfuse
from testbed.models import build, padded_batch, randomise
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH, assert_same_gradients, assert_same_outputs, loss_of, own_part
from tests.distributed.ranks import Pool, watched
from tests.support import STRICT, check

sweep = pytest.mark.sweep
BOTH = [pytest.param(ON_TORCH, id="torch"), pytest.param(STRICT, id="triton", marks=sweep)]


def layer():
    return randomise(
        blocks.Part(
            lambda m, x: (x := x + m.one(m.n1(x))) + m.two(m.n2(x)),
            one=blocks.separate(lambda m, x: blocks.attend(m, *blocks.projected(m, x))),
            two=blocks.mlp(lambda m, x: m.z(F.gelu(m.a(x)))),
            n1=torch.nn.LayerNorm(blocks.WIDTH),
            n2=torch.nn.LayerNorm(blocks.WIDTH),
        )
    )


def stack():
    return blocks.Part(lambda m, x: m.layers[1](m.layers[0](x)), layers=torch.nn.ModuleList([layer(), layer()]))


def assert_fused(model, ran, options):
    remarks = fxfuse.report(model).remarks
    assert {(each.kind, each.rule) for each in remarks} == {("fused", rule) for rule in RULES}, remarks
    assert options["kernels"] == "torch" or (ran["attention"] and ran["matmul"]), ran


RULES = ("norm", "projection", "attention", "mlp")


def data_parallel(mesh, kind, options):
    whole = stack()
    model, x = copy.deepcopy(whole), torch.randn(mesh.size(), 2, 5, blocks.WIDTH)
    if kind == "ddp":
        wrapped = DistributedDataParallel(fxfuse.optimize(model, **options), process_group=mesh.get_group())
    elif kind == "around ddp":
        wrapped = model = fxfuse.optimize(DistributedDataParallel(model, process_group=mesh.get_group()), **options)
    else:
        for each in (*model.layers, model):
            fully_shard(each, mesh=mesh)
        wrapped = fxfuse.optimize(model, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (wrapped, whole)]
    for _ in range(2):
        output, ran = watched(wrapped, x[mesh.get_local_rank()])
        expected = [whole(each) for each in x]
        assert_same_outputs(output, expected[mesh.get_local_rank()])
        loss_of(output).backward()
        (sum(map(loss_of, expected)) / len(x)).backward()
        assert_same_gradients(getattr(wrapped, "module", wrapped), whole)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_fused(model, ran, options)


@pytest.mark.parametrize("options", BOTH)
@pytest.mark.parametrize("kind", ["fsdp2", *(pytest.param(kind, marks=sweep) for kind in ("ddp", "around ddp"))])
def test_data_parallel_training_matches_in_outputs_and_gradients(on_ranks, kind, options):
    on_ranks(2, data_parallel, kind, options)


def fsdp2_on_gpt2(mesh):
    whole = build("gpt2")
    model, inputs = copy.deepcopy(whole), padded_batch(whole, 2, 5) | {"use_cache": False}
    for each in (*model.transformer.h, model):
        fully_shard(each, mesh=mesh)
    output, ran = watched(fxfuse.optimize(model, **STRICT), **inputs)
    assert_same_outputs(output, expected := whole(**inputs))
    for each in (output, expected):
        loss_of(each).backward()
    assert_same_gradients(model, whole)
    return ran["attention"], ran["matmul"]


@sweep
def test_the_layers_of_a_transformers_model_are_fused_between_fsdp2s_hooks(on_ranks):
    assert on_ranks(2, fsdp2_on_gpt2) == [(2, 9)] * 2


def staged(mesh, kind, options):
    whole, x = stack(), torch.randn(4, 5, blocks.WIDTH)
    if kind == "2 x 2":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    along = mesh["pp"] if kind == "2 x 2" else mesh
    place, group, cpu = along.get_local_rank(), along.get_group(), torch.device("cpu")
    if kind == "traced":
        pipe = pipeline(copy.deepcopy(whole), (x[:2],), split_spec={"layers.1": SplitPoint.BEGINNING})
        part, original = fxfuse.optimize(pipe.get_stage_module(place), **options), whole
        stage = pipe.build_stage(place, cpu, group)
    else:
        part, original = copy.deepcopy(whole.layers[place]), whole.layers[place]
        if kind == "2 x 2":
            fxfuse.shard(part, mesh["tp"], x[:2])
        stage = PipelineStage(fxfuse.optimize(part, **options), place, 2, cpu, group=group)

    def loss(output, target):
        return (output * target).sum()

    schedule, target = ScheduleGPipe(stage, 2, loss_fn=loss, scale_grads=False), torch.randn(x.shape)
    output, ran = watched(schedule.step, x) if place == 0 else watched(schedule.step, target=target)
    loss(expected := whole(x), target).backward()
    if place == 1:
        assert_same_outputs(output, expected)
    tp = mesh["tp"] if kind == "2 x 2" else None
    assert_same_gradients(part, original, lambda name, gradient: own_part(part, name, gradient, tp))
    assert_fused(part, ran, options)
    assert ran["send"] and ran["recv"] and bool(ran["all_reduce"]) == (kind == "2 x 2"), ran


@pytest.mark.parametrize("options", BOTH)
@pytest.mark.parametrize("kind", ["traced", *(pytest.param(kind, marks=sweep) for kind in ("by hand", "2 x 2"))])
def test_pipeline_stages_match_in_outputs_and_gradients(on_ranks, kind, options):
    on_ranks(4 if kind == "2 x 2" else 2, staged, kind, options)


def even_llama():
    model = build("llama", layers=1)
    model.resize_token_embeddings(100, mean_resizing=False)  # transformers 5.17 needs it to divide
    return model


def by_tp_plan(mesh, folder, compiler):
    whole = even_llama()
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    inputs, settings = padded_batch(whole, 2, 5), {"max_new_tokens": 3}
    fxfuse.optimize(model, **STRICT | {"compiler": compiler})
    with torch.no_grad():
        output, ran = watched(model, **inputs)
        assert_same_outputs(output.logits, whole(**inputs).logits)
    assert (ran["attention"], ran["matmul"]) == (1, 5), ran
    if compiler == "eager":
        assert torch.equal(model.generate(**inputs, **settings), whole.generate(**inputs, **settings))
    with pytest.warns(fxfuse.UnfusedWarning, match="needs gradients through a DTensor"):
        loss_of(model(**inputs)).backward()
    loss_of(whole(**inputs)).backward()
    assert_same_gradients(model, whole)


@sweep
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_model_that_transformers_sharded_stays_right(tmp_path, compiler):
    even_llama().save_pretrained(tmp_path)
    with contextlib.closing(Pool(2)) as pool:  # transformers makes groups, in which every process must take part
        pool.run(2, by_tp_plan, tmp_path, compiler)


@sweep
def test_a_model_that_a_device_map_spreads_stays_right(tmp_path):
    build("gpt2").save_pretrained(tmp_path)
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "h.0", "ln_f")} | {"lm_head": "cpu"}
    places["transformer.h.1"] = "disk"
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    assert model.transformer.h[1].mlp.c_fc.weight.is_meta
    ran = check(model, **padded_batch(build("gpt2")))
    assert ran.kernels["attention"] == 2
    assert {remark.kind for remark in ran.remarks} == {"fused"}
