"""Logs what a trace reads without a guard. Dynamo takes it for fixed, but another process may find it different."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from fxfuse.private.names import find

_functions = find("torch._dynamo.variables.functions")
_invoke_constant = find("torch._dynamo.variables.functions.invoke_and_store_as_constant")
_Inliner: Any = find("torch._dynamo.symbolic_convert.InliningInstructionTranslator")
_inline_call = find("torch._dynamo.symbolic_convert.InliningInstructionTranslator.inline_call")
_PythonModule: Any = find("torch._dynamo.variables.misc.PythonModuleVariable")
_MODULE_READS = ("call_obj_hasattr", "var_getattr", "tp_getattro_impl")  # each release has two of these


class Read(NamedTuple):
    """A call that must give the same result in another process."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def module_has(module: str, name: str) -> bool:
    return hasattr(importlib.import_module(module), name)


@contextlib.contextmanager
def logged() -> Iterator[list[Read]]:
    """Yields the reads of `assume_constant_result` functions, of the environment and of modules. Hold Dynamo's lock."""
    reads: list[Read] = []

    def log(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reads.append(Read(function, args, kwargs, function(*args, **kwargs)))
        return reads[-1].result

    def invoke(tx: Any, function: Any, *rest: Any) -> Any:
        is_ours = function.__module__.startswith("fxfuse.")  # it depends only on the options, which have a guard
        return _invoke_constant(tx, function if is_ours else lambda *a, **k: log(function, *a, **k), *rest)

    def inline_call(parent: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if function.get_code() is type(os.environ).__getitem__.__code__ and args[1].is_python_constant():
            log(os.getenv, args[1].as_python_constant())
        return _inline_call(parent, function, args, *rest, **options)

    def reading(stock: Any) -> Any:
        def read(module: Any, tx: Any, name: str) -> Any:
            reads.append(Read(module_has, (module.value.__name__, name), {}, hasattr(module.value, name)))
            return stock(module, tx, name)

        return read

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_functions, "invoke_and_store_as_constant", invoke))
        stack.enter_context(mock.patch.object(_Inliner, "inline_call", staticmethod(inline_call)))
        for name in filter(lambda name: hasattr(_PythonModule, name), _MODULE_READS):
            stack.enter_context(mock.patch.object(_PythonModule, name, reading(getattr(_PythonModule, name))))
        yield reads
