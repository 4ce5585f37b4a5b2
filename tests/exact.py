"""Holds products to eager's very bits, on values whose sums are exact in any order."""

import ctypes
import mmap

import torch
from harness import assert_same, check, fresh
from torch.utils import _pytree as pytree


def eighths(*shape, dtype=torch.float32):
    return (torch.randint(-8, 9, shape) / 8).to(dtype)


def integers(*shape, dtype=torch.int8):
    """Over the whole range of the dtype."""
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype)


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-2, 1, shape)


def fenced(x, at_end):
    """A copy whose storage ends, or starts, beside a page that cannot be read or written."""
    data, page = torch.tensor([], dtype=torch.uint8).set_(x.untyped_storage()), mmap.PAGESIZE
    if not len(data):
        return x
    room = -(-len(data) // page) * page
    pages = mmap.mmap(-1, room + 2 * page)
    first = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
    for fence in (first, first + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    start = page + (room - len(data)) * at_end
    copy = torch.frombuffer(pages, dtype=x.dtype, count=len(data) // x.itemsize, offset=start)
    copy.view(torch.uint8).copy_(data)
    return copy.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def exactly(function, *inputs, kernels, **settings):
    """Nothing falls to ATen, and an access outside an input crashes."""
    run = check(function, *inputs, kernels=kernels, scale=0, **settings)
    theirs = fresh(inputs)
    want = function(*theirs), theirs
    for at_end in (True, False):
        ours = pytree.tree_map_only(torch.Tensor, lambda x: fenced(x, at_end), inputs)  # noqa: B023
        assert_same((run(*ours), ours), want, scale=0)
    return run


def for_each(function):
    """One graph for several calls, which is quicker than a compile each."""
    return lambda calls: [function(*arguments) for arguments in calls]


def operands(rows, depth, columns, layout="nt", make=eighths, **settings):
    """In `layout`, a "t" stands for an operand that is transposed. That of `linear` is "nt"."""
    return tuple(
        make(*shape, **settings) if letter == "n" else make(*shape[::-1], **settings).t()
        for letter, shape in zip(layout, [(rows, depth), (depth, columns)], strict=True)
    )


def one_of_each_schedule(make=eighths, **settings):
    """Tiny, along the depth, streamed, and in packed tiles."""
    sizes = [(70, 3, 3, "nn"), (3, 131, 37, "nt"), (3, 37, 131, "nn"), (37, 67, 45, "nt")]
    return [operands(*each, make, **settings) for each in sizes]
