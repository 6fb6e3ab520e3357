"""Every call into Triton's internals: launches, the interpreter's hooks, and compiling without a driver."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

from fxfuse.private.launching import current_stream

Builder = interpreter.InterpreterBuilder
Handle = interpreter.TensorHandle
Watcher = Callable[[np.ndarray], None]

# The interpreter stores these dtypes as integers.
_STORED_AS_INTEGERS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_interpreted = functools.cache(interpreter.InterpretedFunction)


def interpret(kernel: Any, programs: int, keywords: Mapping[str, Any], watcher: Watcher | None = None) -> None:
    """Runs a `@triton.jit` kernel on CPU tensors. `watcher` sees the addresses of each load and store.

    `TRITON_INTERPRET=1` would break real compilation in this process. Instead, `triton.language` is patched for the
    length of the call, so the caller must keep other threads from compiling.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))  # NumPy warns of NaN
        scope = interpreter._LangPatchScope()
        stack.callback(scope.restore)
        _patch_calls(scope)
        _patch_arithmetic(scope)
        # Outside debug mode the interpreter works out whether each integer operation overflows, and drops the answer.
        builder = interpreter.interpreter_builder
        scope.set_attr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
        if watcher is not None:
            _watch_memory(scope, watcher)
        # Triton's own library functions see `tl.core`, which a kernel that imports only `tl` leaves unpatched.
        stack.callback(interpreter._patch_lang(tl.standard.sum.fn).restore)
        _interpreted(kernel.fn)[(programs,)](**keywords)


def launcher(
    kernel: Any, programs: int, keywords: Mapping[str, Any], device: torch.device
) -> tuple[Callable[..., None], Callable[..., None], list[Any]]:
    """Compiles for the current device. Returns two launch functions that skip Triton's JIT wrapper, and the arguments.

    The second makes a programmatic dependent launch. Triton's option for that would compile the same code again.
    """
    compiled = kernel.warmup(grid=(programs,), **keywords)
    run = compiled.run  # reading this loads the kernel, and so sets `function` and the counts of registers
    if limit := _register_limit(keywords, compiled.n_regs, compiled.n_spills):
        compiled = kernel.warmup(grid=(programs,), **keywords, maxnreg=limit)
        run = compiled.run
    function, metadata = compiled.function, compiled.packed_metadata
    dependent, index = copy.copy(run), device.index
    dependent.launch_pdl = True

    def launch(run: Any, *arguments: Any) -> None:
        run(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *arguments)

    def launch_with_scratch(*arguments: Any) -> None:
        context = contextvars.copy_context()  # which leaves the program's own allocator in place
        context.run(triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device))
        context.run(launch, *arguments)

    chosen = launch_with_scratch if getattr(run, "global_scratch_size", 0) else launch
    arguments = [keywords[name] for name in kernel.arg_names]
    return functools.partial(chosen, run), functools.partial(chosen, dependent), arguments


def compile_together(launches: Sequence[tuple[Any, Mapping[str, Any]]]) -> None:
    """Compiles kernels for the current device in parallel. A kernel's compile error is raised when it is launched."""

    def compile_all() -> None:
        with ThreadPoolExecutor(len(launches) or 1) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for kernel, keywords in launches:
                kernel.warmup(grid=(1,), **keywords)

    contextvars.copy_context().run(compile_all)  # after Ctrl-C, Triton 3.6 would leave the mode on


def compile_for(kernel: Any, capability: int, keywords: Mapping[str, Any]) -> tuple[Any, int, int]:
    """Compiles as a launch would, for a GPU that need not be there. Also returns the registers and the spilt bytes."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = binder(**keywords)
    options, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialisation, options)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    if limit := _register_limit(keywords, usage["REG"], usage["STACK"]):
        return compile_for(kernel, capability, {**keywords, "maxnreg": limit})
    return compiled, usage["REG"], usage["STACK"]


def _register_limit(keywords: Mapping[str, Any], registers: int, spills: int) -> int | None:
    """Returns the limit with which to compile again, if ptxas spilt although a thread could have more registers.

    With no limit, ptxas may spill to fit one more block on a multiprocessor. With one, it tends to use all that it is
    given, so a limit on every kernel would halve the occupancy of many.
    """
    limit = min(65_536 // (32 * keywords["num_warps"]), 255)
    return limit if spills and registers < limit and "maxnreg" not in keywords and not torch.version.hip else None


def _patch_calls(scope: Any) -> None:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def patch_tensor(tensor: Any, inner: Any, stock: Any = interpreter._patch_lang_tensor) -> None:
        stock(tensor, inner)
        # Triton 3.6 calls int() on a one-element array for a loop bound, which NumPy 2.4 refuses.
        inner.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    scope.set_attr(JITFunction, "__call__", call)
    scope.set_attr(interpreter, "_patch_lang_tensor", patch_tensor)


def _patch_arithmetic(scope: Any) -> None:
    """Makes the interpreter round to bf16 and FP8 as a GPU does. Kernels only convert and multiply those dtypes."""

    def cast(builder: Any, source: Any, to: Any, stock: Any = Builder.cast_impl) -> Any:
        if source.dtype.scalar in _STORED_AS_INTEGERS or to.scalar in _STORED_AS_INTEGERS:
            return _handle(_numbers(source), to.scalar)
        return stock(builder, source, to)

    def dot(builder: Any, left: Any, right: Any, acc: Any, *_: Any) -> Any:
        product = _numbers(left).astype(np.float32, copy=False) @ _numbers(right).astype(np.float32, copy=False)
        return Handle(product + acc.data, tl.float32)

    def erf(builder: Any, x: Any) -> Any:
        return Handle(torch.from_numpy(np.array(x.data)).erf().numpy(), x.dtype.scalar)

    scope.set_attr(Builder, "cast_impl", cast)
    scope.set_attr(Builder, "create_fp_to_fp", lambda builder, source, to, rounding: cast(builder, source, to))
    scope.set_attr(Builder, "create_dot", dot)
    scope.set_attr(Builder, "create_erf", erf)  # the stock one is a Python loop


def _watch_memory(scope: Any, watcher: Watcher) -> None:
    def watched(stock: Any, mask_at: int) -> Any:
        def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
            addresses = args[0].data
            watcher(addresses[np.broadcast_to(args[mask_at].data, addresses.shape).astype(bool)])
            return stock(builder, *args, **kwargs)

        return access

    scope.set_attr(Builder, "create_masked_load", watched(Builder.create_masked_load, 1))
    scope.set_attr(Builder, "create_masked_store", watched(Builder.create_masked_store, 2))


def _numbers(handle: Any) -> np.ndarray:
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if handle.dtype.scalar in _STORED_AS_INTEGERS:
        return (
            torch.from_numpy(np.array(handle.data, order="C"))
            .view(_STORED_AS_INTEGERS[handle.dtype.scalar])
            .float()
            .numpy()
        )
    return handle.data


def _handle(numbers: np.ndarray, dtype: Any) -> Any:
    if dtype not in _STORED_AS_INTEGERS:
        return Handle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    nearest = torch.from_numpy(np.array(numbers, dtype=np.float32, order="C")).to(_STORED_AS_INTEGERS[dtype])
    return Handle(nearest.view(torch.uint16 if dtype == tl.bfloat16 else torch.uint8).numpy(), dtype)
