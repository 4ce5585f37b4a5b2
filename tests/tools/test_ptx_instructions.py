"""Hand-written PTX with known answers, through the product's driver and the stand-in."""

import math
import struct

import pytest
import torch

from tools.ptx import hooks
from torchfuse.errors import TorchfuseError
from torchfuse.runtime import driver
from torchfuse.targets import parse_target

NAN, INF, TINY = math.nan, math.inf, 2.0**-130
GPU_NAN, MINUS_ZERO, ONE = 0x7FFFFFFF, 0x80000000, 0x3F800000

MODULE = """
.version 8.0
.target sm_90
.address_size 64
%s
.visible .entry test(.param .u64 memory) .maxntid 64, 1, 1
{
  .reg .pred %%p;
  .reg .b16 %%h<5>;
  .reg .b32 %%r<5>, %%t;
  .reg .b64 %%d<5>, %%own;
  .shared .align 4 .b8 tile[256];
  ld.param.u64 %%own, [memory];
  mov.u32 %%t, %%tid.x;
  mad.wide.u32 %%own, %%t, 8, %%own;
  %s
}
"""


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    driver._device.cache_clear()
    hooks.use_stand_in(monkeypatch.setattr)
    yield
    driver._device.cache_clear()


def run(body, threads=1, words=None, declarations=""):
    """Gives the 64-bit words of memory. Each thread's %own points at the word of its number."""
    memory = torch.zeros(words or threads, dtype=torch.int64)
    code = (MODULE % (declarations, body)).encode()
    kernel = driver.load(code, ["test"], parse_target("cuda:sm_90"), memory.device)["test"]
    kernel(1, threads, struct.pack("Q", memory.data_ptr()))
    return [word % 2**64 for word in memory.tolist()]


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def f64(value):
    return struct.unpack("Q", struct.pack("d", value))[0]


#: An instruction, the registers' widths from the result on, the operands, and the result's bits.
ANSWERS = {
    "saturating casts": [
        ("cvt.rzi.s32.f32", "rr", [f32(3e9)], 2**31 - 1),
        ("cvt.rzi.s32.f32", "rr", [f32(-INF)], 2**31),
        ("cvt.rzi.s32.f32", "rr", [f32(-2.9)], 2**32 - 2),
        ("cvt.rzi.s32.f32", "rr", [f32(NAN)], 0),
        ("cvt.rzi.s64.f32", "dr", [f32(NAN)], 2**63),
        ("cvt.rzi.s32.f64", "rd", [f64(NAN)], 2**31),
        ("cvt.rzi.u32.f32", "rr", [f32(-1)], 0),
        ("cvt.rzi.u8.f32", "hr", [f32(300)], 255),
        ("cvt.rzi.u64.f64", "dd", [f64(2.0**64)], 2**64 - 1),
        ("cvt.rni.s32.f32", "rr", [f32(2.5)], 2),
        ("cvt.sat.s8.s32", "rr", [-200], 2**32 - 128),
        ("cvt.s8.s32", "rr", [0x180], 2**32 - 128),
        ("cvt.u64.s16", "dh", [-1], 2**64 - 1),
        ("cvt.sat.f32.f32", "rr", [f32(NAN)], 0),
        ("cvt.sat.f32.f32", "rr", [f32(7)], ONE),
    ],
    "rounding": [
        ("add.rn.f32", "rrr", [ONE, f32(2.0**-30)], ONE),
        ("add.rp.f32", "rrr", [ONE, f32(2.0**-30)], ONE + 1),
        ("sub.rz.f32", "rrr", [ONE, f32(2.0**-30)], ONE - 1),
        ("sub.rm.f32", "rrr", [ONE, ONE], MINUS_ZERO),
        ("mul.rz.f32", "rrr", [f32(3e38), f32(2)], f32(INF) - 1),
        ("fma.rn.f32", "rrrr", [ONE + 1, ONE - 2, f32(-1)], f32(-(2.0**-46))),
        ("fma.rm.f32", "rrrr", [f32(2.0**-60), f32(-(2.0**-60)), ONE], ONE - 1),
        ("div.rz.f32", "rrr", [ONE, f32(3)], f32(1 / 3) - 1),
        ("sqrt.rp.f32", "rr", [f32(2)], f32(2**0.5) + 1),
        ("cvt.rz.f32.s32", "rr", [2**25 - 1], f32(2**25 - 2)),
        ("cvt.rp.f32.f64", "rd", [f64(1 + 2.0**-40)], ONE + 1),
        ("cvt.rmi.f32.f32", "rr", [f32(-0.5)], f32(-1)),
        ("cvt.rpi.f32.f32", "rr", [f32(-0.5)], MINUS_ZERO),
        ("cvt.rz.f16.f32", "hr", [f32(1e6)], 0x7BFF),
        ("cvt.rm.f16.f32", "hr", [f32(-1e6)], 0xFC00),
        ("cvt.rn.f16.f64", "hd", [f64(1 + 2.0**-11 + 2.0**-40)], 0x3C01),
        ("cvt.rn.bf16x2.f32", "rrr", [ONE, f32(-2)], 0x3F80C000),
        ("cvt.rn.f16x2.e4m3x2", "rh", [0x7E81], 0x5F009800),
        ("cvt.rn.f16x2.e4m3x2", "rh", [0x80FF], 0x80007FFF),
    ],
    "NaN and subnormals": [
        ("add.f32", "rrr", [f32(-NAN), ONE], GPU_NAN),
        ("mov.f32", "rr", [0xFFC00001], 0xFFC00001),
        ("cvt.rn.bf16.f32", "hr", [f32(-NAN)], 0x7FFF),
        ("max.f32", "rrr", [f32(NAN), ONE], ONE),
        ("min.f32", "rrr", [ONE, f32(NAN)], ONE),
        ("max.NaN.f32", "rrr", [ONE, f32(NAN)], GPU_NAN),
        ("min.f32", "rrr", [0, MINUS_ZERO], MINUS_ZERO),
        ("max.NaN.f32", "rrr", [MINUS_ZERO, 0], 0),
        ("copysign.f32", "rrr", [MINUS_ZERO, ONE], f32(-1)),
        ("setp.ne.f32", "prr", [f32(NAN), ONE], 0),
        ("setp.geu.f32", "prr", [f32(NAN), ONE], 1),
        ("setp.gt.ftz.f32", "prr", [f32(TINY), 0], 0),
        ("mul.f32", "rrr", [f32(TINY), ONE], f32(TINY)),
        ("mul.ftz.f32", "rrr", [f32(-TINY), f32(1e30)], MINUS_ZERO),
        ("ex2.approx.ftz.f32", "rr", [f32(-130)], 0),
        ("div.approx.f32", "rrr", [f32(2.0**127), f32(2.0**127)], 0),
        ("rcp.approx.ftz.f64", "dd", [f64(3) + 1], f64(1 / 3) >> 32 << 32),
    ],
    "integers": [
        ("mul.wide.s32", "drr", [-2, 2**31 - 1], 2**64 - 2**32 + 2),
        ("mul.hi.u64", "ddd", [-1, -1], 2**64 - 2),
        ("mul.hi.s16", "hhh", [-2, 3], 0xFFFF),
        ("dp2a.lo.s32.u32", "rrrr", [0xFFFF0002, 0x0909FF03, 1000], 1000 + 6 - 255),
        ("dp2a.hi.u32.s32", "rrrr", [0x00050002, 0xFF030909, 0], 6 - 5),
        ("dp4a.s32.s32", "rrrr", [0xFF010203, 0x02020202, 1], 11),
        ("div.s32", "rrr", [2**31, -1], 2**31),
        ("rem.s32", "rrr", [-7, 2], 2**32 - 1),
        ("shl.b32", "rrr", [1, 32], 0),
        ("shr.s32", "rrr", [-8, 99], 2**32 - 1),
        ("shr.u32", "rrr", [-8, 99], 0),
        ("shf.l.wrap.b32", "rrrr", [0xF0000000, 1, 36], 0x1F),
        ("clz.b64", "rd", [1], 63),
        ("brev.b32", "rr", [3], 0xC0000000),
        ("bfe.s32", "rrrr", [0xE0, 4, 4], 2**32 - 2),
        ("bfe.u32", "rrrr", [-1, 28, 8], 15),
        ("bfi.b32", "rrrrr", [0x1A, 0xFFF, 4, 4], 0xFAF),
        ("prmt.b32", "rrrr", [0x33221180, 0x77665544, 0x8714], 0xFF771144),
        ("lop3.b32", "rrrrr", [0xF0, 0xCC, 0xAA, 0x68], 0x68),
        ("setp.lo.u32", "prr", [1, -1], 1),
        ("add.cc.u32", "rrr", [-1, 2], 1),
        ("addc.u32", "rrr", [5, 0], 6),
        ("sub.cc.u32", "rrr", [0, 1], 2**32 - 1),
        ("subc.u32", "rrr", [5, 0], 4),
    ],
}
WIDTHS = {"h": 16, "r": 32, "d": 64}


@pytest.mark.parametrize("cases", ANSWERS.values(), ids=ANSWERS)
def test_known_answers(cases):
    lines = []
    for k, (mnemonic, (result, *kinds), operands, _) in enumerate(cases):
        names = [f"%{kind}{n + 1}" for n, kind in enumerate(kinds)]
        for name, value in zip(names, operands, strict=True):
            lines.append(f"mov.b{WIDTHS[name[1]]} {name}, {value};")
        lines.append(f"{mnemonic} {'%p' if result == 'p' else f'%{result}0'}, {', '.join(names)};")
        if result == "p":
            result = "r"
            lines.append("selp.u32 %r0, 1, 0, %p;")
        lines.append(f"st.global.b{WIDTHS[result]} [%own+{8 * k}], %{result}0;")
    got = run("\n".join(lines), words=len(cases))
    assert [(case, hex(g)) for case, g in zip(cases, got, strict=True) if g != case[-1]] == []


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_floats_convert_as_torch_does(name, dtype):
    body = f"""
      .reg .b64 %at;
      mov.u64 %at, %own;
      mov.u32 %r0, 0;
    again:
      cvt.u16.u32 %h0, %r0;
      cvt.f32.{name} %r1, %h0;
      mul.rn.f32 %r2, %r1, 0f3FC00000;
      cvt.rn.{name}.f32 %h1, %r2;
      st.global.b32 [%at], %r1;
      st.global.v2.b16 [%at+4], {{%h1, 0}};
      add.s64 %at, %at, 8;
      add.s32 %r0, %r0, 1;
      setp.ge.u32 %p, %r0, 65536;
      @!%p bra again;
    """
    words = torch.tensor(run(body, words=65536))
    wide = torch.arange(65536).short().view(dtype).float()
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(words.view(torch.float32)[::2], wide, **exactly)
    # Half of these products are ties, and some overflow.
    torch.testing.assert_close(words.view(dtype)[2::4], (wide * 1.5).to(dtype), **exactly)


def test_the_hosts_flushing_of_subnormals_does_not_reach_a_kernel():
    body = f"ld.global.u32 %r0, [%own]; add.u32 %r0, %r0, {f32(TINY)}; add.f32 %r0, %r0, %r0;"
    torch.set_flush_denormal(True)
    try:
        got = run(body + "st.global.b32 [%own], %r0;")
    finally:
        torch.set_flush_denormal(False)
    assert got == [f32(2 * TINY)]


@pytest.mark.parametrize(
    ("operands", "source"),
    [
        ("bfly.b32 %r0|%p, %t, 5, 31", lambda t: t ^ 5),
        ("down.b32 %r0|%p, %t, 3, 31", lambda t: t + 3 if t % 32 < 29 else None),
        ("up.b32 %r0|%p, %t, 2, 0x1800", lambda t: t - 2 if t % 8 >= 2 else None),
        ("idx.b32 %r0|%p, %t, 19, 0x101f", lambda t: t // 16 * 16 + 3),
    ],
)
def test_shuffles(operands, source):
    body = f"shfl.sync.{operands}, -1; selp.u32 %r1, 1, 0, %p; st.v2.u32 [%own], {{%r0, %r1}};"
    assert run(body, 64) == [t if source(t) is None else source(t) + 2**32 for t in range(64)]


def test_half_a_warp_may_shuffle_under_its_own_mask():
    body = (
        "setp.lt.u32 %p, %t, 16; @%p shfl.sync.bfly.b32 %t, %t, 1, 31, 0xffff; st.u32 [%own], %t;"
    )
    assert run(body, 32) == [t ^ (t < 16) for t in range(32)]


def test_threads_meet_at_a_barrier_and_share_memory():
    body = """
      mov.u32 %r0, tile;
      mad.lo.s32 %r1, %t, 4, %r0;
      st.shared.u32 [%r1], %t;
      bar.sync 0;
      mad.lo.s32 %r1, %t, -4, %r0;
      ld.shared.u32 %r2, [%r1+252];
      st.global.u32 [%own], %r2;
    """
    assert run(body, 64) == list(range(63, -1, -1))


def test_calls_tables_and_each_threads_own_local_memory():
    declarations = """
      .const .align 2 .b8 table[4] = {1, 0, 254, 255};
      .func (.param .b32 result) plus_entry(.param .b32 x) {
        .reg .b32 %r<2>;
        ld.param.u32 %r0, [x];
        ld.const.s16 %r1, [table+2];
        add.s32 %r0, %r0, %r1;
        st.param.b32 [result], %r0;
        ret;
      }
    """
    body = """
      .local .align 4 .b8 depot[8];
      st.local.u32 [depot+4], %t;
      bar.sync 0;
      ld.local.u32 %r0, [depot+4];
      { .param .b32 in; .param .b32 out;
        st.param.b32 [in], %r0; call.uni (out), plus_entry, (in); ld.param.b32 %r1, [out]; }
      st.global.u32 [%own], %r1;
    """
    assert run(body, 64, declarations=declarations) == [(t - 2) % 2**32 for t in range(64)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frobnicate.b32 %r0, %r1;", "`frobnicate.b32`: unknown instruction"),
        ("add.rn.oddly.f32 %r0, %r1, %r2;", "`add.rn.oddly.f32`: unknown instruction"),
        ("ld.global.oddly.u32 %r0, [%own];", "`ld.global.oddly.u32`: unknown instruction"),
        ("mov.u32 %r0, %clock;", "unknown operand %clock"),
        (".oddly 3;", "unknown directive `.oddly`"),
        ("bar.sync 1, 32;", "unknown barrier"),
        ("ld.global.v2.u32 {%r0, %r1}, [%own+4];", "MISALIGNED_ADDRESS.*ld.global.v2.u32"),
        ("st.shared.u32 [tile+256], %t;", "outside shared memory"),
        ("setp.eq.u32 %p, %t, 40; @%p trap;", "a trap.* in thread 40 of block 0"),
        ("setp.lt.u32 %p, %t, 32; @%p bar.sync 0;", "divergent barrier"),
        ("setp.lt.u32 %p, %t, 32; @%p bar.sync 0;\n@!%p bar.sync 0;", "divergent barrier"),
        ("setp.ne.u32 %p, %t, 3; @%p shfl.sync.bfly.b32 %t, %t, 1, 31, -1;", "divergent shuffle"),
        ("shfl.sync.bfly.b32 %t, %t, 1, 31, 1;", "outside its mask"),
    ],
)
def test_a_fault_is_named_and_the_next_launch_works(body, message):
    with pytest.raises(TorchfuseError, match=message):
        run(body, 64)
    assert run("bar.sync 0; st.u32 [%own], %t;", 64) == list(range(64))


def test_only_a_mapped_file_may_be_misaligned(tmp_path):
    content = struct.pack("<xI3x", 7)
    (tmp_path / "weights").write_bytes(content)
    mapped = torch.from_file(str(tmp_path / "weights"), size=8, dtype=torch.uint8)
    body = "ld.global.u32 %%r0, [%d]; st.u32 [%%own], %%r0;"
    assert run(body % (mapped.data_ptr() + 1)) == [7]
    copied = mapped.clone()
    with pytest.raises(TorchfuseError, match="MISALIGNED_ADDRESS"):
        run(body % (copied.data_ptr() + 1))


def test_a_block_past_the_launch_bounds_is_refused():
    with pytest.raises(TorchfuseError, match="block that the kernel does not allow"):
        run("ret;", 96)
