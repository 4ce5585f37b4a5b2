"""The instructions that are more than a formula: memory, control flow and other threads."""

from __future__ import annotations

import re
from collections.abc import Callable

from tools.ptx.formulas import compute
from tools.ptx.scope import Scope, identifier, word_of, words_of
from tools.ptx.syntax import Instruction, PtxError, bits_of

#: Takes the instruction, its scope and the pattern's named groups, and gives C++ statements.
_Rule = Callable[..., str]
_RULES: list[tuple[re.Pattern[str], _Rule]] = []

# Threads run one at a time on coherent memory, so volatility and cache advice change nothing.
_ACCESS = r"""
    (\.volatile)? (\.(?P<space>global|shared|local|const|param)(::cta|::func|::entry)?)?
    (\.(ca|cg|cs|lu|cv|wb|wt))? (\.nc)? (\.L1::(evict_\w+|no_allocate))? (\.L2::(64|128|256)B)?
    (\.v(?P<count>[248]))? \.(?P<type_name>[bsu](8|16|32|64)|f32|f64)
"""


def execute(instruction: Instruction, scope: Scope) -> str:
    for pattern, rule in _RULES:
        if match := pattern.fullmatch(instruction.mnemonic):
            return rule(instruction, scope, **match.groupdict())
    return compute(instruction, scope)


def _rule(pattern: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.append((re.compile(pattern, re.VERBOSE), rule))
        return rule

    return register


def _site(instruction: Instruction) -> str:
    """Names the instruction in a fault. Threads also compare it, to see that they have met."""
    return f'"{instruction.mnemonic} at line {instruction.line}"'


def _located(instruction: Instruction, space: str, address: str, size: int, is_store: bool) -> str:
    access = f"Space::{space}_, {address}, {size}, {int(is_store)}"
    return f"locate(thread, {access}, {_site(instruction)})"


@_rule(rf"(?P<verb>ld|st) {_ACCESS}")
def _access(
    instruction: Instruction,
    scope: Scope,
    verb: str,
    space: str | None,
    count: str | None,
    type_name: str,
) -> str:
    place, data = instruction.operands if verb == "st" else reversed(instruction.operands)
    words = words_of(data)
    if len(words) != int(count or 1):
        raise PtxError(f"{len(words)} values do not fit the instruction")
    size, address = len(words) * bits_of(type_name) // 8, scope.address(place)
    at = _located(instruction, space or "generic", address, size, is_store=verb == "st")
    moves = [
        f"at[{k}] = {scope.read(word, type_name)};"
        if verb == "st"
        else scope.write(word, type_name, f"at[{k}]")
        for k, word in enumerate(words)
    ]
    return f"auto at = ({type_name}*){at}; {' '.join(moves)}"


@_rule(r"prefetch (\.global)? \.(L1|L2(::evict_(last|normal))?)")
def _prefetch(instruction: Instruction, scope: Scope) -> str:
    return ""


@_rule(r"mov \.(?P<type_name>b32|b64)")
def _pack_or_unpack(instruction: Instruction, scope: Scope, type_name: str) -> str:
    to, source = instruction.operands
    count = max(len(words_of(to)), len(words_of(source)))
    if count == 1:
        return compute(instruction, scope)
    bits = bits_of(type_name) // count
    if isinstance(source, tuple):
        parts = (f"u64({scope.read(w, f'u{bits}')}) << {k * bits}" for k, w in enumerate(source))
        return scope.write(to, type_name, " | ".join(parts))
    writes = (scope.write(w, f"u{bits}", f"all >> {k * bits}") for k, w in enumerate(words_of(to)))
    return f"const u64 all = {scope.read(source, type_name)}; {' '.join(writes)}"


@_rule(r"bra (\.uni)?")
def _branch(instruction: Instruction, scope: Scope) -> str:
    [label] = instruction.operands
    return f"goto {identifier(word_of(label))};"


@_rule(r"ret (\.uni)?")
def _return(instruction: Instruction, scope: Scope) -> str:
    return "return;"


@_rule("trap")
def _trap(instruction: Instruction, scope: Scope) -> str:
    return f'thread.fail(thread, Fault::trap, {_site(instruction)}, "a trap");'


@_rule(r"call (\.uni)?")
def _call(instruction: Instruction, scope: Scope) -> str:
    [function] = (each for each in instruction.operands if isinstance(each, str))
    names = [name for each in instruction.operands if isinstance(each, tuple) for name in each]
    return f"{identifier(function)}({', '.join(['thread', *map(scope.parameter, names)])});"


@_rule(r"bar (\.cta)? \.sync | barrier (\.cta)? \.sync (\.aligned)?")
def _barrier(instruction: Instruction, scope: Scope) -> str:
    if instruction.operands != ("0",):
        raise PtxError("unknown barrier: only barrier 0, of the whole block, is known")
    return f"thread.wait_for_block(thread, {_site(instruction)});"


@_rule(r"bar \.warp \.sync")
def _warp_barrier(instruction: Instruction, scope: Scope) -> str:
    [members] = (scope.read(each, "u32") for each in instruction.operands)
    return f"thread.exchange(thread, {_site(instruction)}, {members}, 0, thread.lane);"


@_rule(r"shfl \.sync \.(?P<mode>up|down|bfly|idx) \.b32")
def _shuffle(instruction: Instruction, scope: Scope, mode: str) -> str:
    results, *sources = instruction.operands
    value, lane, limits, members = (scope.read(each, "u32") for each in sources)
    to, in_range = (*words_of(results), "_")[:2]
    exchange = f"thread.exchange(thread, {_site(instruction)}, {members}, {value}, from.lane)"
    return (
        f"const Source from = shuffle_source(thread.lane, Shuffle::{mode}, {lane}, {limits}); "
        f"const u32 got = {exchange}; "
        f"{scope.write(to, 'u32', 'got')} {scope.write(in_range, 'pred', 'from.in_range')}"
    )
