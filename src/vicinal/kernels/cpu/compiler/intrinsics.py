"""The types in the signature of a Numba intrinsic."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import base, typing

TypingContext: TypeAlias = typing.Context
Context: TypeAlias = base.BaseContext
Signature: TypeAlias = typing.Signature
Values: TypeAlias = Sequence[ir.Value]
Codegen: TypeAlias = Callable[[Context, ir.IRBuilder, Signature, Values], ir.Value | None]
Intrinsic: TypeAlias = tuple[Signature, Codegen]
