"""The order and the width of the memory instructions in the kernels' sm_90 machine code."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import product

import pytest
import torch
import triton

from fxfuse.codegen.kernel import bind, candidates
from fxfuse.codegen.row.spec import Operand
from fxfuse.runtime.offline import OfflineGpu, compile_launch
from tests.codegen import specs
from tests.codegen.real_kernels import Kernel, in_training, kernels_of
from tests.support import swept

BF16 = torch.bfloat16
WAIT, START_NEXT = "ACQBULK", "PREEXIT"
_ACCESS = re.compile(r"LDG|STG|ATOMG|RED|UTMA|CCTL\.E\.PF|(LD|ST|ATOM)\b")
_LINE = re.compile(r"^(\.L_x_\d+):|\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)[^;`]*(?:`\((\S+)\))?", re.MULTILINE)


@dataclass
class Code:
    call: object
    tile: object
    spill_bytes: int
    instructions: list
    loops: list

    def before(self, *names):
        """The accesses of global memory that precede the first instruction with one of these names."""
        end = next(i for i, each in enumerate(self.instructions) if each.startswith(names))
        return list(filter(_ACCESS.match, self.instructions[:end]))


def read(call, tile):
    compiled = compile_launch(call, tile, "sm_90")
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(compiled.cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions, labels, loops = [], {}, []
    for label, name, target in _LINE.findall(listing):
        labels[label] = len(instructions)
        instructions += [name] * bool(name)
        if name.startswith("BRA") and target and target in labels:
            loops.append(instructions[labels[target] :])
    return Code(call, tile, compiled.spill_bytes, instructions, loops)


@functools.cache
def codes(name, batch, length, slots=None, precision=None, *, every=False):
    padded = name == "bert" or length == 1
    kernels = kernels_of(name, BF16, None, padded, batch, length, slots, precision)
    gpu = OfflineGpu("sm_90")
    launches = [launch for kernel in kernels for launch in gpu.launches(kernel.spec, kernel.tensors, every=every)]
    return [
        read(*launch) for launch in {(call.spec, call.sizes, tile): (call, tile) for call, tile in launches}.values()
    ]


def of_kind(skeleton, found):
    found = [code for code in found if code.call.spec.skeleton == skeleton]
    assert found
    return found


def bytes_of(load):
    return {"128": 16, "64": 8, "U16": 2, "U8": 1}.get(next(iter(re.findall(r"\.(128|64|U16|U8)\b", load)), ""), 4)


DECODING = [
    pytest.param(("llama", 1, 1, 4096), marks=pytest.mark.oldest),
    swept(("llama", 16, 1, 4096)),
    ("gptj", 1, 1, 512, "int8"),
    swept(("llama", 1, 1, 512, "fp8")),
    swept(("llama", 4, 1, 512, "int8")),
    swept(("llama", 4, 1, 512, "fp8")),
    swept(("gpt2", 1, 1, 256)),
    swept(("gpt2", 8, 1, 1024)),
    swept(("gptj", 1, 1, 512)),
]
LARGER = [("bert", 1, 128), *map(swept, [("bert", 32, 512), ("clip", 8, 77), ("llama", 1, 4096), ("gpt2", 1, 100)])]


@pytest.mark.parametrize("case", DECODING, ids=str)
def test_few_rows_load_their_weights_first_and_touch_nothing_else_until_the_wait(case):
    for code in of_kind("matmul", codes(*case)):
        call, tile, early = code.call, code.tile, code.before(WAIT, "BAR")
        assert early == code.before(WAIT)
        assert all(re.fullmatch(r"LDG\.E\.(128|64)", load) for load in early)
        # Those loads are exactly one step of the weights.
        weights = call.arguments["groups"][0].branches[0].weights[0]
        column = len(weights) * tile.n * weights[0].pointer.element_size()
        assert min(tile.k, call.sizes.depth[0]) <= sum(map(bytes_of, early)) * 32 * tile.warps / column <= tile.k
        assert len(call.kernel.early_reads(call, tile)) >= len(weights)
        assert code.before(START_NEXT) == []


@pytest.mark.parametrize("case", [*DECODING, *LARGER], ids=str)
def test_every_other_kernel_waits_before_it_touches_memory(case):
    others = [code for code in codes(*case) if not code.call.kernel.early_reads(code.call, code.tile)]
    assert [code.before(WAIT) for code in others] == [[]] * len(others) != []


@pytest.mark.parametrize("case", [*DECODING, *LARGER], ids=str)
def test_no_default_spills(case):
    assert {code.spill_bytes for code in codes(*case)} == {0}


def narrow_loads(found):
    """Those in the innermost loops. A persistent kernel's one loop holds its epilogue too."""
    loops = [(code, loop) for code in of_kind("matmul", found) for loop in code.loops if not code.tile.persistent]
    assert any(load.startswith("LDG") for _, loop in loops for load in loop)
    narrow = ((code, load) for code, loop in loops for load in loop if load.startswith("LDG") and bytes_of(load) < 4)
    return {(str(code.tile), code.call.sizes) for code, _ in narrow}


@pytest.mark.parametrize("case", [DECODING[1], *LARGER], ids=str)
def test_no_matmul_loop_has_a_16_bit_load(case):
    assert narrow_loads(codes(*case)) == set()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case", [("llama", 1, 1, 512), ("gptj", 1, 1, 512), ("gpt2", 8, 1, 512), ("gpt2", 1, 100)], ids=str
)
def test_nor_has_that_of_any_other_candidate(case):
    assert narrow_loads(codes(*case, every=True)) == set()


def backward_codes(name, batch, length, skeleton, *, every=False, last=None):
    """The backward pass's launches of one kind, or only those for the `last` ops of the model."""
    ops = kernels_of(name, BF16, None, name == "bert", batch, length)[-(last or 0) :]
    # Each op's forward pass ends with its own kind of kernel.
    steps = [(op, in_training([op])) for op in ops]
    ends = [[each.spec.skeleton for each in found].index(op.spec.skeleton) + 1 for op, found in steps]
    kernels = [each for (_, found), end in zip(steps, ends, strict=True) for each in found[end:]]
    gpu, kernels = OfflineGpu("sm_90"), [each for each in kernels if each.spec.skeleton == skeleton]
    launches = [launch for each in kernels for launch in gpu.launches(each.spec, each.tensors, every=every)]
    return [read(*each) for each in {(call.spec, call.sizes, tile): (call, tile) for call, tile in launches}.values()]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "batch", "length", "settings"),
    [
        ("gpt2", 3, 333, {"last": 1}),  # the head, whose width is odd
        swept("llama", 4, 2048, {"every": True}),
        *(swept(name, 3, 333, {}) for name in ("llama", "gpt2", "gptj", "bert")),
        *(swept("llama", 1, length, {}) for length in (9, 100)),
    ],
    ids=str,
)
def test_no_product_of_a_backward_pass_has_a_16_bit_load(name, batch, length, settings):
    """Anywhere in the kernel, since a short loop is unrolled."""
    found = backward_codes(name, batch, length, "matmul", **settings)
    assert {code.call.spec.any_depth for code in found} == {False, True}  # the input's gradient, and the weight's
    for code in found:
        loads = [each for each in code.instructions if each.startswith(("LDG.", "LDGSTS", "UTMALDG"))]
        assert min(map(bytes_of, loads)) >= 4, (str(code.tile), code.call.sizes)


MASKS = {"causal": None, "spans": None, "padding": Operand(torch.bool, rows=False), "dense": Operand(torch.bool)}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("mask", "head", "length"),
    [
        ("spans", 64, 2048),
        *(swept(*case) for case in product(MASKS, (64, 128), (2048, 333)) if case != ("spans", 64, 2048)),
    ],
)
def test_the_backward_pass_of_an_attention_has_unmasked_loops_and_no_spills(mask, head, length):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    tensors = [empty(4, length, heads, head).transpose(1, 2) for heads in (32, 8, 8)]
    spec = specs.attention(BF16, causal=True, zero_if_all_masked=True, heads_inner=True)
    if mask != "causal":
        spec = specs.attention_with_spans(BF16, MASKS[mask], zero_if_all_masked=True, heads_inner=True)
        tensors += [empty(4, 1, length if each.rows else 1, length, dtype=torch.bool) for each in spec.operands]
        tensors.append(empty(4, 1, length, 3, dtype=torch.int32))
    backward = in_training([Kernel(spec, tuple(tensors))])[-1]
    code = read(*OfflineGpu("sm_90").launches(backward.spec, backward.tensors)[0])
    loops = [Counter(each.partition(".")[0] for each in loop) for loop in code.loops]
    solid_keys, edge_keys, solid_queries, edge_queries = (loop for loop in loops if loop["HGMMA"])
    scores = code.tile.m * code.tile.n // (32 * code.tile.warps)  # for each thread
    assert code.spill_bytes == 0
    for solid, edge in ((solid_keys, edge_keys), (solid_queries, edge_queries)):
        # A mask takes a comparison and a selection for each score. The loop's own counters take a few.
        masking = [sum(loop[name] for name in ("ISETP", "FSETP", "SEL", "FSEL")) for loop in (solid, edge)]
        assert masking[0] <= 10 and masking[1] >= masking[0] + 2 * scores
        assert (solid["LDG"], solid["LDGSTS"] > 0) == (0, True)  # every load is pipelined
        assert solid["WARPGROUP"] <= 6  # ptxas has not put a wait after each instruction of a product


@pytest.mark.parametrize("case", DECODING, ids=str)
def test_decode_attention_prefetches_its_cache_and_keeps_two_tiles_in_flight(case):
    for code in of_kind("attention", codes(*case)):
        assert [each for each in code.before("STG") if each.startswith("CCTL")]
        # The copies before the first product fill the buffers, and the loop then refills one of them at each step.
        (loop,) = [loop for loop in code.loops if any(each.startswith("LDGSTS") for each in loop)]
        ahead, step = (sum(each.startswith("LDGSTS") for each in part) for part in (code.before("HMMA"), loop))
        assert ahead >= 2 * step > 0


def test_each_of_berts_products_fills_an_h100_at_128_tokens():
    products = of_kind("matmul", codes("bert", 1, 128))
    assert len(products) >= 4
    assert min(code.call.programs(code.tile) for code in products) >= 100


@pytest.mark.oldest
def test_large_products_have_a_persistent_candidate_that_loads_with_tma():
    gpu = OfflineGpu("sm_90")
    products = [each for each in kernels_of("llama", BF16, None, False, 1, 4096) if each.spec.skeleton == "matmul"]
    for kernel in products[:3]:  # with three branches, with a residual, and gated
        call = bind(kernel.spec, kernel.tensors)
        schedule = next(each for each in candidates(gpu, call, vendor=False) if each.tile.persistent)
        code = read(*gpu.launches_of(call, [schedule])[-1])
        assert (code.before(WAIT), code.spill_bytes, code.call.programs(code.tile)) == ([], 0, 132)
        assert {"UTMALDG", "HGMMA"} <= {each.partition(".")[0] for loop in code.loops for each in loop}
        assert not any(each.startswith("LDGSTS") for each in code.instructions)
