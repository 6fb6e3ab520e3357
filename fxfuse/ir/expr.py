"""`Expr`: an elementwise formula that evaluates in torch and prints as Triton.

Every value is an fp32 number or a boolean. Lower precision appears only as an explicit `rounded`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch


@dataclass(frozen=True)
class Primitive:
    """An operation as a torch function, as Triton code with `{0}`, `{1}` for its arguments, and as a derivative.

    `derivative(g, y, *arguments)` gets the gradient `g` of the result `y`, and returns the gradient of each argument.
    It is None for a piecewise constant operation, such as a comparison.
    """

    evaluate: Callable[..., torch.Tensor]
    triton: str
    derivative: Callable[..., list[Expr]] | None
    boolean: bool = False


def _uniform(seed: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    """Hashes the seed's bits and the column to a number in [0, 1), with the constants of Chris Wellons' lowbias32."""
    x = (seed.view(torch.int32).long() + column.long() * 0x9E3779B9) & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x846CA68B & 0xFFFFFFFF
    return (x >> 8) * 2.0**-24


def _unless_zero(g: Expr, term: Expr) -> Expr:
    """Returns `term`, or 0 where `g` is 0: in the untaken branch of a `where`, an infinite slope would give NaN."""
    return where(apply("eq", g, 0.0), 0.0, term)


def _div_gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    return [g / b if b.op == "constant" or b == WIDTH else _unless_zero(g, g / b), _unless_zero(g, -g * y / b)]


def _max_min_gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    first_wins = ~(a <= b) if y.op == "maximum" else ~(a >= b)
    first = where(first_wins, g, where(apply("eq", a, b), g * y.value, 0.0) if y.value else 0.0)
    return [first, g - first]


def _rounding_gradient(g: Expr, y: Expr, x: Expr) -> list[Expr]:
    """Rounds the gradient too, because in torch a gradient has the dtype of its tensor."""
    return [apply(y.op, g)]


def _row_max_gradient(*_: Expr) -> list[Expr]:
    raise NotImplementedError("row_max serves only FP8 scales and a loss's statistics, which get no gradient")


def _adding_product(code: str) -> Primitive:
    """Returns `total + left @ right.T`. Each factor gets the product's gradient, which the caller must multiply."""
    return Primitive(lambda total, left, right: total + left @ right.mT, code, lambda g, y, *_: [g, g, g])


# These are not elementwise: their last two arguments are a row spec's `Factor`s.
PRODUCTS = {
    "add_product": _adding_product("add_product({0}, {1}, {2}, False)"),
    "add_split_product": _adding_product("add_product({0}, {1}, {2}, True)"),
}
PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(torch.add, "{0} + {1}", lambda g, y, a, b: [g, g]),
    "sub": Primitive(torch.sub, "{0} - {1}", lambda g, y, a, b: [g, -g]),
    "mul": Primitive(torch.mul, "{0} * {1}", lambda g, y, a, b: [g * b, g * a]),
    "div": Primitive(torch.div, "{0} / {1}", _div_gradient),
    "abs": Primitive(torch.abs, "tl.abs({0})", lambda g, y, x: [g * (number(x > 0.0) - (x < 0.0))]),
    "floor": Primitive(torch.floor, "tl.floor({0})", None),
    "sign": Primitive(torch.sign, "tl.where({0} > 0.0, 1.0, tl.where({0} < 0.0, -1.0, 0.0))", None),
    "exp": Primitive(torch.exp, "tl.exp({0})", lambda g, y, x: [_unless_zero(g, g * y)]),
    "log": Primitive(torch.log, "tl.log({0})", lambda g, y, x: [_unless_zero(g, g / x)]),
    "sqrt": Primitive(torch.sqrt, "tl.sqrt({0})", lambda g, y, x: [_unless_zero(g, g * 0.5 / y)]),
    "rsqrt": Primitive(torch.rsqrt, "tl.rsqrt({0})", lambda g, y, x: [_unless_zero(g, g * y * y * y * -0.5)]),
    "erf": Primitive(torch.erf, "tl.erf({0})", lambda g, y, x: [g * apply("exp", -x * x) * (2 / math.sqrt(math.pi))]),
    "sin": Primitive(torch.sin, "tl.sin({0})", lambda g, y, x: [g * apply("cos", x)]),
    "cos": Primitive(torch.cos, "tl.cos({0})", lambda g, y, x: [-g * apply("sin", x)]),
    "sigmoid": Primitive(torch.sigmoid, "1.0 / (1.0 + tl.exp(-{0}))", lambda g, y, x: [g * (y * (1.0 - y))]),
    # Triton code may call the functions in `codegen/primitives.py`, as these do.
    "uniform": Primitive(_uniform, "uniform({0}, {1})", None),
    "tanh": Primitive(torch.tanh, "tanh({0})", lambda g, y, x: [g * (1.0 - y * y)]),
    "expm1": Primitive(torch.expm1, "expm1({0})", lambda g, y, x: [_unless_zero(g, g * (y + 1.0))]),
    "log1p": Primitive(torch.log1p, "log1p({0})", lambda g, y, x: [_unless_zero(g, g / (x + 1.0))]),
    # On a GPU, Triton's maximum and minimum ignore NaN unless they are told to propagate it.
    "maximum": Primitive(torch.maximum, "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", _max_min_gradient),
    "minimum": Primitive(torch.minimum, "tl.minimum({0}, {1}, tl.PropagateNan.ALL)", _max_min_gradient),
    "where": Primitive(
        torch.where, "tl.where({0}, {1}, {2})", lambda g, y, c, a, b: [g, where(c, g, 0.0), where(c, 0.0, g)]
    ),
    "lt": Primitive(torch.lt, "{0} < {1}", None, boolean=True),
    "le": Primitive(torch.le, "{0} <= {1}", None, boolean=True),
    "eq": Primitive(torch.eq, "{0} == {1}", None, boolean=True),
    "and": Primitive(torch.logical_and, "{0} & {1}", None, boolean=True),
    "or": Primitive(torch.logical_or, "{0} | {1}", None, boolean=True),
    "not": Primitive(torch.logical_not, "{0} == 0", None, boolean=True),
    "number": Primitive(torch.Tensor.float, "{0}.to(tl.float32)", None),
    "float16": Primitive(lambda x: x.half().float(), "{0}.to(tl.float16).to(tl.float32)", _rounding_gradient),
    "bfloat16": Primitive(lambda x: x.bfloat16().float(), "{0}.to(tl.bfloat16).to(tl.float32)", _rounding_gradient),
    # These two reductions need a kernel that sees whole rows. `row_max` may or may not ignore a NaN.
    "row_sum": Primitive(
        lambda x, inside: torch.where(inside, x, 0.0).sum(-1, keepdim=True),
        "tl.sum(tl.where({1}, {0}, 0.0), 1, keep_dims=True)",
        lambda g, y, x, inside: [g, g],
    ),
    "row_max": Primitive(
        lambda x, inside: torch.where(inside, x, -math.inf).amax(-1, keepdim=True),
        'tl.max(tl.where({1}, {0}, float("-inf")), 1, keep_dims=True)',
        _row_max_gradient,
    ),
    **PRODUCTS,
}


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A primitive applied to `args`, a `constant` with its `value`, or a `variable` with its `name`.

    The `value` of a maximum or a minimum is its first argument's share of the gradient at a tie.
    """

    op: str
    args: tuple[Expr, ...] = ()
    value: float = 0.0
    name: str = ""
    boolean: bool = False

    @cached_property
    def digest(self) -> str:
        """A hash of the content, used for equality. Comparing shared subexpressions as trees would be exponential."""
        content = (self.op, [arg.digest for arg in self.args], self.value, self.name, self.boolean)
        return hashlib.sha256(repr(content).encode()).hexdigest()[:24]

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest}>"

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __add__(self, other: Value) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return number(self) if other == 1 else apply("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return self * other

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return self * -1.0

    def __lt__(self, other: Value) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Value) -> Expr:
        return Expr("and", (self, truth(other)), boolean=True)

    def __or__(self, other: Value) -> Expr:
        return Expr("or", (self, truth(other)), boolean=True)

    def __invert__(self) -> Expr:
        return Expr("not", (self,), boolean=True)


Value = Expr | float

FLOAT32 = torch.finfo(torch.float32)
IN_ROW = Expr("variable", name="in_row", boolean=True)
WIDTH = Expr("variable", name="width")
COLUMN = Expr("variable", name="column")
IN_SPAN = Expr("variable", name="in_span", boolean=True)
# Attention's variables: a key's `exp(score - peak)`, and a query's maximum score, sum of weights and normalised result.
WEIGHT, PEAK, TOTAL, RESULT = (Expr("variable", name=name) for name in ("weight", "row_peak", "row_total", "result"))
# In attention's backward pass: the gradient of a key's final weight, and its probability-weighted mean for a query.
D_COUNT, DELTA = (Expr("variable", name=name) for name in ("d_count", "delta"))


def operand(index: int, dtype: torch.dtype = torch.float32) -> Expr:
    """Returns the variable that stands for an element of the kernel's operand number `index`."""
    return Expr("variable", name=f"v{index}", boolean=dtype == torch.bool)


def numbered(tensors: Sequence[torch.Tensor], first: int = 0) -> dict[str, torch.Tensor]:
    """Returns the `variables` for `evaluate` that bind `tensors` to consecutive operands, starting at `first`."""
    return {operand(index).name: tensor for index, tensor in enumerate(tensors, first)}


def number(x: Value) -> Expr:
    if not isinstance(x, Expr):
        if abs(x) > FLOAT32.max:  # rounds to the fp32 maximum if it is close, and otherwise to infinity
            x = torch.tensor(x, dtype=torch.float64, device="cpu").float().item()
        return Expr("constant", value=float(x))
    return Expr("number", (x,)) if x.boolean else x


def truth(x: Value) -> Expr:
    return x if isinstance(x, Expr) and x.boolean else ~apply("eq", x, 0.0)


def apply(op: str, *args: Value) -> Expr:
    """Applies the primitive `op`, after converting literals and booleans in `args` to fp32 expressions."""
    return Expr(op, tuple(map(number, args)), boolean=PRIMITIVES[op].boolean)


def extreme(op: str, x: Value, y: Value, tie: float) -> Expr:
    return replace(apply(op, x, y), value=tie)


def where(condition: Value, then: Value, otherwise: Value) -> Expr:
    return Expr("where", (truth(condition), number(then), number(otherwise)))


def rounded(x: Value, dtype: torch.dtype) -> Expr:
    """Rounds `x` to the nearest value that `dtype` can represent."""
    if dtype == torch.bool:
        return truth(x)
    x, name = number(x), dtype_name(dtype)
    return apply(name, x) if name in PRIMITIVES and x.op != name else x


def row_sum(x: Value) -> Expr:
    return Expr("row_sum", (number(x), IN_ROW))


def row_max(x: Value) -> Expr:
    return Expr("row_max", (number(x), IN_ROW))


def add_product(total: Expr, left: Expr, right: Expr, *, split: bool) -> Expr:
    """Returns `total + left @ right.T`. With `split`, a kernel keeps 16 bits of each factor and uses tensor cores."""
    return Expr("add_split_product" if split else "add_product", (total, left, right))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Returns each distinct subexpression of `roots` once, in topological order."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    done = dict(replacements)
    for expr in walk([root]):
        if expr not in done:
            done[expr] = replace(expr, args=tuple(done[arg] for arg in expr.args))
    return done[root]


def operands_in(*roots: Expr) -> list[int]:
    """Returns the sorted indices of the operands that the expressions read."""
    names = (expr.name for expr in walk(roots))
    return sorted({int(name[1:]) for name in names if name[:1] == "v" and name[1:].isdigit()})


def evaluate(roots: Sequence[Expr], variables: Mapping[str, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    steps = walk(roots)
    last_use = {arg: expr for expr in steps for arg in expr.args}
    values: dict[Expr, torch.Tensor] = {}
    for expr in steps:
        if expr.op == "constant":
            values[expr] = torch.full((), expr.value, dtype=torch.float32, device=device)
        elif expr.op == "variable":
            values[expr] = variables[expr.name] if expr.boolean else variables[expr.name].float()
        else:
            values[expr] = PRIMITIVES[expr.op].evaluate(*(values[arg] for arg in expr.args))
        for arg in set(expr.args):
            if last_use[arg] is expr and arg not in roots:
                del values[arg]
    return [values[root] for root in roots]
