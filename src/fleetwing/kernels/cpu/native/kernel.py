"""From a Python function to object code with one symbol: `void entry(int64 *args, int64 task)`."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit, types

from fleetwing.kernels.cpu.isa import Isa
from fleetwing.kernels.cpu.native.memory import Memory
from fleetwing.kernels.cpu.native.types import ADDRESS, F32, I32, I64, OPTIONS, PointerType

SCALARS = {int: types.int64, float: types.float32}


def kernel(**pointers: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a function of (task, *args). `pointers` says what each of its pointers holds."""

    def compile_(function: Callable[..., None]) -> Any:
        arguments = [
            PointerType(pointers[name]) if name in pointers else SCALARS[parameter.annotation]
            for name, parameter in inspect.signature(function).parameters.items()
        ]
        return njit(types.void(*arguments), no_cfunc_wrapper=True, **OPTIONS)(function)

    return compile_


def build(isa: Isa, name: str, options: tuple[Any, ...], machine: Any, entry: str) -> bytes:
    """`name` is the module and function that make the kernel."""
    source, _, maker = name.partition(".")
    made = getattr(importlib.import_module(f"{__package__}.{source}"), maker)(Memory(isa), *options)
    ((arguments, result),) = made.overloads.items()
    module = llvm.parse_assembly(made.inspect_llvm(arguments))
    module.link_in(llvm.parse_assembly(_wrapper(entry, result.fndesc.mangled_name, arguments)))
    # Names that numba makes up are unique only within the process that compiles.
    for symbol in (*module.functions, *module.global_variables):
        if (
            not symbol.is_declaration
            and symbol.name != entry
            and symbol.linkage.name != "appending"
        ):
            symbol.linkage = "internal"
    return machine.emit_object(module)


def _wrapper(entry: str, symbol: str, arguments: tuple[Any, ...]) -> str:
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64]), entry)
    builder = ir.IRBuilder(function.append_basic_block())
    words, task = function.args
    # A numba function begins with places for its result and its exception. Kernels have neither.
    values = [builder.alloca(ADDRESS), builder.alloca(ADDRESS), task]
    for index, type_ in enumerate(arguments[1:]):
        word = builder.load(builder.gep(words, [I64(index)]))
        if isinstance(type_, PointerType):
            word = builder.inttoptr(word, ADDRESS)
        elif type_ == types.float32:
            word = builder.bitcast(builder.trunc(word, I32), F32)
        values.append(word)
    builder.call(
        ir.Function(module, ir.FunctionType(I32, [v.type for v in values]), symbol), values
    )
    builder.ret_void()
    return str(module)
