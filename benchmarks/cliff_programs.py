"""Random programs at the size of `benchmarks.cliffs`, in which every line leads to a result."""

import re
from collections.abc import Callable, Mapping
from random import Random

import torch
from torch import Tensor

from benchmarks import generator
from benchmarks.cliff_cases import BYTES, LEAST_RANKS, Case, Name, laid_out, large_shape

#: A sum of whole numbers is exact in float32 up to here, in any order.
_EXACT = 2**22
#: A value may have this many times the elements of an input.
_GROWTH = 3
_VARIABLE = re.compile(r"\b(?:[abc]|v\d+)\b")


def build(name: Name, size: int = BYTES) -> Case:
    rng = name.generator()
    inputs = _inputs(rng, name, size)
    while True:
        lines, values = _lines(rng, inputs)
        returned = sorted({list(lines)[-1], *rng.sample(list(lines), rng.choice([0, 0, 1, 2]))})
        # Eager would spend time on lines that a compiler drops.
        live = set(returned)
        for variable, source in reversed(lines.items()):
            live.update(_VARIABLE.findall(source) if variable in live else ())
        lines = {variable: source for variable, source in lines.items() if variable in live}
        if len(lines) > 1 and any(_is_work(each, lines[each], values) for each in lines):
            break
    used = [each for each in inputs if each in live]
    body = [f"{variable} = {source}" for variable, source in lines.items()]
    text = "\n    ".join([f"def f({', '.join(used)}):", *body, f"return {', '.join(returned)}"])
    return Case(generator.function_of(text), [inputs[each] for each in used], text)


def _inputs(rng: Random, name: Name, size: int) -> dict[str, Tensor]:
    dtype = getattr(torch, name.dtype)
    rank = max(rng.choice([1, 2, 2, 2, 3, 3, 4]), LEAST_RANKS[name.layout])
    shape = large_shape(rng, rank, dtype, size)
    smaller = [n if rng.random() < 0.5 else 1 for n in shape][rng.randrange(2) :]
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 7)}.get(dtype, (-3, 4))
    layouts = name.layout, rng.choice([name.layout, "contiguous"]), "contiguous"
    return {
        variable: laid_out(rng, torch.randint(low, high, each).to(dtype), layout)
        for variable, each, layout in zip("abc", (shape, shape, smaller), layouts, strict=True)
    }


def _lines(rng: Random, inputs: Mapping[str, Tensor]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Only the last may round, so that no comparison or index hangs on a last bit."""
    steps: list[Callable[..., str]] = [generator.step] * rng.randint(2, 8)
    steps += [generator.rounding_step] * (rng.random() < 0.4)
    lines, values = {}, dict(inputs)
    while len(lines) < len(steps):
        # Later lines mostly build on the newest values, so that few are dropped.
        recent = dict([*inputs.items(), *list(values.items())[-2:]])
        known = recent if rng.random() < 0.5 or not lines else dict(list(values.items())[-2:])
        source = steps[len(lines)](rng, known)
        try:
            result = generator.evaluate(source, known, _GROWTH * inputs["a"].numel())
        except generator.REFUSALS:
            continue
        if result.float().abs().max() <= _EXACT:
            variable = f"v{len(lines) + 1}"
            lines[variable], values[variable] = source, result
        elif len(lines) == len(steps) - 1 > 1:
            break
    return lines, values


def _is_work(variable: str, source: str, values: Mapping[str, Tensor]) -> bool:
    """Whether a line goes over much data. Without one, only the cost of a call would be timed."""
    result, operands = values[variable], [values[each] for each in _VARIABLE.findall(source)]
    memory = result.untyped_storage().data_ptr()
    is_view = any(x.untyped_storage().data_ptr() == memory for x in operands)
    touched = result if "index_select" in source else max([result, *operands], key=Tensor.numel)
    return not is_view and 2 * touched.numel() >= values["a"].numel()
