"""`pack_weights=True` on whole models."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fxfuse
from fxfuse.passes import pipeline
from fxfuse.runtime import devices
from fxfuse.weights import packing
from tests.runtime.stand_in import StandIn
from tests.support import STRICT, assert_same

pytestmark = pytest.mark.oldest

PACK = STRICT | {"kernels": "torch", "pack_weights": True}
WIDTH = 8


class InputMajor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) * 0.3), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Siblings(nn.Module):
    """The names mislead: `k_proj` reads another input, and is nobody's sibling."""

    def __init__(self, linear=nn.Linear, width=WIDTH):
        super().__init__()
        self.a, self.b, self.c, self.k_proj = (linear(WIDTH, width) for _ in range(4))

    def forward(self, x):
        return self.a(x), self.b(x), self.c(x), self.k_proj(x.flip(0))


PACKED = [["a.weight", "b.weight", "c.weight"], ["a.bias", "b.bias", "c.bias"]]


def sharing(model):
    """The names of the parameters in each storage that has several."""
    names = {}
    for name, parameter in model.named_parameters():
        names.setdefault(parameter.untyped_storage().data_ptr(), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def storage_bytes(model):
    return sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}.values())


def call(model, mode=torch.no_grad):
    """Compares with the class's own `forward`, on the weights as they are now."""
    x = torch.randn(3, WIDTH, dtype=model.a.weight.dtype)
    with mode():
        expected = Siblings.forward(model, x)
        assert_same(model(x), expected)
    return model


def packed(model=None, mode=torch.no_grad, **options):
    return call(fxfuse.optimize(model or Siblings(), **PACK | options), mode)


@pytest.fixture
def vendor(monkeypatch, tmp_path):
    """`kernels="auto"` on a GPU where the vendor's library wins."""
    gpu = StandIn()
    gpu.costs[None] = 0.1
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(devices, "device_for", lambda device: gpu)
    monkeypatch.setattr(pipeline, "_kernels", lambda options, device: "auto")


def vendor_products(model):
    with torch.no_grad(), torch.profiler.profile() as trace:
        model(torch.randn(3, WIDTH))
    return sum(event.name in ("aten::addmm", "aten::mm", "aten::bmm", "aten::baddbmm") for event in trace.events())


@pytest.mark.parametrize("linear", [nn.Linear, InputMajor])
def test_siblings_become_one_product_and_nothing_else_changes(vendor, linear):
    model = Siblings(linear)
    parameters, state, size = list(model.parameters()), copy.deepcopy(model.state_dict()), storage_bytes(model)
    old = [StorageWeakRef(parameter.untyped_storage()) for parameter in parameters]

    def assert_unchanged():
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert list(model.state_dict()) == list(state)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
        assert storage_bytes(model) == size

    assert sharing(packed(model)) == PACKED
    assert_unchanged()
    assert [storage.expired() for storage in old] == [True] * 6 + [False] * 2
    assert vendor_products(model) == 2
    report = fxfuse.report(model)
    assert report.graphs == 1
    # The first run already met packed weights.
    assert sorted(choice.schedule for choice in report.choices) == ["vendor library", "vendor library, packed"]

    assert sharing(fxfuse.restore(model)) == []
    assert_unchanged()
    assert not any("fxfuse" in name for parameter in parameters for name in vars(parameter))


@pytest.mark.filterwarnings("ignore:pack_weights")  # `state` is an alias of what is loaded with assign=True
def test_a_model_that_is_unpacked_behind_our_back_stays_right(vendor):
    model = packed()
    twin, state = copy.deepcopy(model), Siblings().state_dict()
    model.load_state_dict(state)
    assert vendor_products(call(model)) == 2
    model.half().float()
    assert (sharing(model), vendor_products(call(model))) == ([], 4)
    twin.load_state_dict(state, assign=True)
    assert sharing(call(twin)) == PACKED
    twin.b.weight.data = torch.randn(WIDTH, WIDTH)
    assert vendor_products(call(twin)) == 4
    mine = twin.b.weight.data_ptr()
    assert (sharing(fxfuse.restore(twin)), twin.b.weight.data_ptr()) == ([], mine)


@pytest.mark.filterwarnings("ignore::fxfuse.reports.remarks.UnfusedWarning")
def test_training_works_after_a_first_call_in_inference_mode():
    model = Siblings()
    twin, x = copy.deepcopy(model), torch.randn(3, WIDTH)
    optimisers = [torch.optim.AdamW(each.parameters(), lr=0.1, foreach=True) for each in (model, twin)]
    packed(model, torch.inference_mode)
    for each, optimiser in zip((model, twin), optimisers, strict=True):
        for _ in range(2):
            optimiser.zero_grad()
            sum(output.square().sum() for output in each(x)).backward()
            optimiser.step()
        with torch.no_grad():
            each.b.weight.mul_(2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert sharing(call(model)) == PACKED
    with torch.inference_mode():
        fxfuse.restore(model)
    assert not any(parameter.is_inference() for parameter in model.parameters())


def test_a_model_that_was_built_in_inference_mode_packs_and_unpacks():
    with torch.inference_mode():
        model = Siblings()
    assert sharing(packed(model, torch.inference_mode)) == PACKED
    assert sharing(fxfuse.restore(model)) == []


def test_only_the_option_keeps_a_model_packed():
    model = Siblings()
    fxfuse.explain(model, (torch.randn(3, WIDTH),), pack_weights=True)
    assert sharing(model) == []
    addresses = [parameter.data_ptr() for parameter in packed(model).parameters()]
    assert [parameter.data_ptr() for parameter in packed(model).parameters()] == addresses
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert sharing(loaded) == PACKED
    assert sharing(fxfuse.restore(loaded)) == []
    assert sharing(packed(model, pack_weights=False)) == []


def test_the_backend_packs_too():
    model = Siblings()
    with torch.no_grad():
        torch.compile(model, backend="fxfuse", options=PACK)(torch.randn(3, WIDTH))
    assert sharing(model) == PACKED


def tie_parameter(model):
    model.k_proj.weight = model.a.weight
    model.c.weight = model.b.weight


def tie_memory(model):
    model.register_buffer("unused", model.a.weight.detach())


def make_a_view(model):
    model.a.weight.data = torch.randn(2, WIDTH, WIDTH)[1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (tie_parameter, [["a.weight", "b.weight"], PACKED[1]]),
        (tie_memory, [names[1:] for names in PACKED]),
        (make_a_view, [names[1:] for names in PACKED]),
        (nn.Module.share_memory, []),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ties_are_kept(change, expected):
    model = Siblings()
    change(model)
    assert sharing(packed(model)) == expected


def from_numpy(weight):
    weight.data = torch.from_numpy(array := weight.detach().numpy().copy())
    return array


ALIASES = {"data": lambda w: w.data, "numpy": lambda w: w.detach().numpy(), "from_numpy": from_numpy}


@pytest.mark.parametrize("kind", ALIASES)
def test_packing_warns_that_it_unties_an_alias(kind):
    model = Siblings()
    alias = ALIASES[kind](model.a.weight)
    with pytest.warns(UserWarning, match="a write to it no longer reaches them"):
        assert sharing(packed(model)) == PACKED
    assert alias.tolist() == model.a.weight.tolist()


def test_a_write_through_an_alias_reaches_a_packed_weight_until_restore_warns():
    model = packed()
    alias = model.a.weight.data
    alias.fill_(1)
    assert call(model).a.weight.eq(1).all()
    with pytest.warns(UserWarning, match="a write to it no longer reaches them"):
        assert sharing(fxfuse.restore(model)) == []


@pytest.mark.filterwarnings("error:pack_weights")
def test_what_a_backward_pass_has_saved_is_no_alias():
    model = Siblings()
    x = torch.randn(3, WIDTH, requires_grad=True)
    output = model(x)[0]
    assert sharing(packed(model)) == PACKED
    assert_same(torch.autograd.grad(output.sum(), x)[0], model.a.weight.detach().sum(0).expand(3, -1).contiguous())


def test_products_with_a_bias_lie_together(vendor):
    model = Siblings()
    model.b.bias = None
    assert sharing(packed(model)) == [PACKED[0], ["a.bias", "c.bias"]]
    assert vendor_products(model) == 3


def test_no_parameter_loses_its_alignment():
    assert all(parameter.data_ptr() % 16 == 0 for parameter in packed(Siblings(width=3)).parameters())


def test_weights_that_fsdp_manages_stay_where_they_are():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        model, x = Siblings(), torch.randn(3, WIDTH)
        with torch.no_grad():
            expected = model(x)
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)), reshard_after_forward=False)
            assert_same(fxfuse.optimize(model, **PACK)(x), expected)
        assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}
        assert sharing(model) == []
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("strict", [False, True])
def test_a_failure_leaves_the_model_as_it_was(monkeypatch, strict):
    def join(group, real=packing._join):
        if group[0].dim() == 1:  # the weights are packed by now
            raise torch.OutOfMemoryError("out of memory")
        real(group)

    monkeypatch.setattr(packing, "_join", join)
    model = Siblings()
    state = copy.deepcopy(model.state_dict())
    if strict:
        with pytest.raises(Exception, match="out of memory"):
            packed(model)
    else:
        remark = fxfuse.report(packed(model, strict=False)).remarks[-1]
        assert (remark.kind, remark.reason) == (
            "declined",
            "the weights were not packed: OutOfMemoryError: out of memory",
        )
    assert sharing(model) == []
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.filterwarnings("error:pack_weights")
def test_a_loaded_llama_packs_and_saves(tmp_path):
    llama().save_pretrained(tmp_path / "before")
    model, tokens = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "before"), torch.randint(32, (2, 5))
    state = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        expected = model(tokens).logits
        assert_same(fxfuse.optimize(model, **PACK)(tokens).logits, expected)
    names = [[name.split(".")[-2] for name in group] for group in sharing(model)]
    assert names == [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "after")
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "after")
    torch.testing.assert_close(saved.state_dict(), state, rtol=0, atol=0)


@pytest.mark.sweep
def test_graphs_from_inductor_hold_whether_or_not_the_weights_are_packed(vendor):
    model = llama()
    twin = copy.deepcopy(model)
    fxfuse.optimize(model, strict=True, pack_weights=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*alias.*")
        for unpack in (False, True):  # the second graph is traced on packed weights, and then runs on others
            for shape in [(2, 5), (1, 1)]:
                tokens = torch.randint(32, shape)
                assert_same(model(tokens).logits, twin(tokens).logits)
            assert len(sharing(model)) == (0 if unpack else 2)
            model.double().float()
    report = fxfuse.report(model)
    assert report.graphs == 2
    assert sum(choice.schedule == "vendor library, packed" for choice in report.choices) == 4
