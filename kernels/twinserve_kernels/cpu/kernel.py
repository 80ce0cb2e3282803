"""How a kernel is declared, and how its arguments travel from the host as 64-bit words.

A kernel is a function `(task, *arguments)` whose tasks are independent. Its annotations say how
each argument travels:

- `int`, `bool` and `float` as themselves;
- a pointer as a tensor's address, and `Rows` as its address and the stride of its first dimension;
- a NamedTuple field by field, from any host object with attributes of those names.

None travels as zeros, whatever the annotation.
"""

import inspect
import struct
from collections.abc import Callable, Iterator
from typing import Any, get_args

from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

from twinserve_kernels.cpu.pointers import I64, ROWS, Words

# With NumPy's error model a division cannot raise, and kernels have no way to report errors.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, bool: types.boolean, float: types.float64}
_WORDS = get_args(Words)[1]

compiled = njit(**_OPTIONS)
"""Marks a function that kernels call."""

inlined = njit(forceinline=True, **_OPTIONS)
"""The same, for one that is too small to be worth a call."""


class Kernel:
    """Used as a decorator. Nothing is compiled until `llvm_ir` is called."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.name = f"twinserve_{body.__name__}"
        self._body = body
        _task, *parameters = inspect.signature(body).parameters.values()
        self._types = [_numba_type(parameter.annotation) for parameter in parameters]

    def encode(self, arguments: tuple[Any, ...]) -> list[int]:
        words: list[int] = []
        for kind, value in zip(self._types, arguments, strict=True):
            _encode(kind, value, words)
        return words

    def llvm_ir(self) -> tuple[str, str]:
        """A module, and the name in it of a C function `void (int64 task, int64 *words)`."""
        body, arguments_type = inlined(self._body), types.Tuple(self._types)

        @intrinsic
        def decode(_: Any, words: Any) -> Any:
            def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                loads = (builder.load(builder.gep(args[0], [I64(i)])) for i in range(2**31))
                return _decode(builder, context.get_value_type(arguments_type), loads)

            return arguments_type(words), emit

        @cfunc(types.void(types.int64, _WORDS), error_model="numpy")
        def entry(task: int, words: Words) -> None:
            body(task, *decode(words))

        return entry.inspect_llvm(), entry.native_name


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if hasattr(annotation, "_fields"):
        fields = [_numba_type(field) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    return get_args(annotation)[1]


def _encode(kind: Any, value: Any, words: list[int]) -> None:
    if isinstance(kind, types.CPointer):
        words.append(0 if value is None else value.data_ptr())
    elif kind is ROWS:
        words += (0, 0) if value is None else (value.data_ptr(), value.stride(0))
    elif isinstance(kind, types.BaseNamedTuple):
        for name, field in zip(kind.fields, kind, strict=True):
            _encode(field, None if value is None else getattr(value, name), words)
    elif kind is types.float64:
        words += struct.unpack("q", struct.pack("d", value or 0.0))
    else:
        words.append(int(value or 0))


def _decode(builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, ir.Aggregate):
        value = kind(ir.Undefined)
        for index, field in enumerate(kind.elements):
            value = builder.insert_value(value, _decode(builder, field, words), index)
        return value
    if isinstance(kind, ir.PointerType):
        return builder.inttoptr(next(words), kind)
    if isinstance(kind, ir.IntType):
        return builder.trunc(next(words), kind)
    return builder.bitcast(next(words), kind)
