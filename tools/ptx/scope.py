"""The C++ for PTX's names and literals. A register is an unsigned integer that holds its bits."""

from __future__ import annotations

import re
from collections import ChainMap
from dataclasses import dataclass

from tools.ptx.syntax import Address, Operand, PtxError, Variable, bits_of

_SPECIAL_REGISTERS = {
    "%laneid": "thread.lane",
    "WARP_SZ": "32",
    **{
        f"%{name}.{axis}": f"thread.{name}[{k}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for k, axis in enumerate("xyz")
    },
}
_INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|0|[1-9]\d*))U?")
_FLOAT_BITS = re.compile(r"0([fFdD])([0-9a-fA-F]+)")
_DECIMAL = re.compile(r"-?\d+\.\d*")


@dataclass(frozen=True)
class Symbol:
    variable: Variable
    #: The register, or the variable's address in its own space.
    text: str


class Scope:
    def __init__(self, outer: Scope | None = None) -> None:
        self.symbols: ChainMap[str, Symbol] = outer.symbols.new_child() if outer else ChainMap()

    def read(self, operand: Operand, type_name: str) -> str:
        """Its value as a `type_name`. A 16-bit float is widened to an f32."""
        word = word_of(operand)
        if word.startswith("!"):
            return f"!{self.read(word[1:], 'pred')}"
        if type_name in ("f32", "f64"):
            if literal := _FLOAT_BITS.fullmatch(word):
                spelled = "f32" if literal[1] in "fF" else "f64"
                return f"{type_name}(AS_{spelled}(0x{literal[2]}ull))"
            if _DECIMAL.fullmatch(word):
                return f"{type_name}({word})"
            return f"AS_{type_name}({self._symbol(word, 'reg').text})"
        if type_name in ("f16", "bf16"):
            return f"widen_{type_name}({self._symbol(word, 'reg').text})"
        return f"{type_name}({self._bits(word, type_name)})"

    def write(self, operand: Operand, type_name: str, value: str) -> str:
        """A signed value that is narrower than its register is extended by its sign."""
        if operand == "_":
            return ""
        register = self._symbol(word_of(operand), "reg").text
        conversion = f"BITS_{type_name}" if type_name in ("f32", "f64") else type_name
        return f"{register} = {conversion}({value});"

    def address(self, operand: Operand) -> str:
        if not isinstance(operand, Address):
            raise PtxError(f"{operand} is not an address")
        base = self.symbols.get(operand.base)
        is_narrow = base and base.variable.space == "reg" and base.variable.bytes == 4
        return f"{'u32' if is_narrow else 'u64'}({self._bits(operand.base)} + {operand.offset}ll)"

    def parameter(self, name: str) -> str:
        return self._symbol(name, "param").text

    def _bits(self, word: str, type_name: str = "u64") -> str:
        if symbol := self.symbols.get(word):
            # Only shared memory has addresses of its own. The others are the host's.
            if symbol.variable.space not in ("reg", "shared") and bits_of(type_name) < 64:
                raise PtxError(f"the address of {word} does not fit in a .{type_name}")
            return symbol.text
        if word in _SPECIAL_REGISTERS:
            return _SPECIAL_REGISTERS[word]
        return literal_bits(word)

    def _symbol(self, name: str, space: str) -> Symbol:
        symbol = self.symbols.get(name)
        if symbol is None or symbol.variable.space != space:
            raise PtxError(f"unknown operand {name}")
        return symbol


def literal_bits(word: str) -> str:
    if literal := _FLOAT_BITS.fullmatch(word):
        return f"0x{literal[2]}ull"
    if literal := _INTEGER.fullmatch(word):
        return f"{literal[1]}ull"
    raise PtxError(f"unknown operand {word}")


def word_of(operand: Operand) -> str:
    if not isinstance(operand, str):
        raise PtxError(f"unknown form of operand {operand}")
    return operand


def words_of(operand: Operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (word_of(operand),)


def identifier(name: str) -> str:
    """Distinct names stay distinct, and none is a keyword."""
    return "ptx_" + re.sub(r"[^a-zA-Y0-9_]", lambda match: f"Z{ord(match[0]):x}", name)
