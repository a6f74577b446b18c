"""One instruction at a time, against values worked out from the PTX ISA."""

import numpy as np
import pytest

from tests.ptx.snippets import run

NAN, INF = float("nan"), float("inf")
REGISTERS = {"u2": "%h", "i2": "%h", "u4": "%r", "i4": "%r", "u8": "%d", "i8": "%d", "f4": "%f"}

# The instruction, the types of its result and inputs, the inputs, and the result.
CASES = [
    ("add.s32", "i4 i4 i4", (2**31 - 1, 1), -(2**31)),
    ("sub.s64", "i8 i8 i8", (1, 2**40), 1 - 2**40),
    ("neg.s32", "i4 i4", (5,), -5),
    ("abs.s32", "i4 i4", (-5,), 5),
    ("min.s32", "i4 i4 i4", (-1, 1), -1),
    ("min.u32", "i4 i4 i4", (-1, 1), 1),
    ("div.s32", "i4 i4 i4", (-7, 2), -3),
    ("rem.s32", "i4 i4 i4", (-7, 2), -1),
    ("div.u64", "u8 u8 u8", (2**64 - 1, 3), (2**64 - 1) // 3),
    ("mul.wide.s32", "i8 i4 i4", (-(2**30), 12), -12 * 2**30),
    ("mul.wide.u16", "u4 u2 u2", (65535, 65535), 65535**2),
    ("mul.hi.s32", "i4 i4 i4", (-3, 2**30), -1),
    ("mul.hi.u32", "u4 u4 u4", (2**32 - 1, 2**32 - 1), 2**32 - 2),
    ("mul.hi.u64", "u8 u8 u8", (2**64 - 1, 2**64 - 3), (2**64 - 1) * (2**64 - 3) >> 64),
    ("mul.hi.s64", "i8 i8 i8", (-(3**39), 5**27), -(3**39) * 5**27 >> 64),
    ("mad.lo.s32", "i4 i4 i4 i4", (-3, 4, 5), -7),
    ("shl.b32", "u4 u4 u4", (1, 32), 0),
    ("shl.b64", "u8 u8 u4", (1, 40), 2**40),
    ("shr.s32", "i4 i4 u4", (-8, 2**31), -1),
    ("shr.u32", "u4 u4 u4", (2**31, 31), 1),
    ("shf.l.wrap.b32", "u4 u4 u4 u4", (0xAB000000, 0x12345678, 40), 0x345678AB),
    ("shf.r.clamp.b32", "u4 u4 u4 u4", (1, 2, 40), 2),
    ("bfe.u32", "u4 u4 u4 u4", (0xABCD, 4, 8), 0xBC),
    ("bfe.s32", "i4 u4 u4 u4", (0xABCD, 4, 8), 0xBC - 256),
    ("bfe.s64", "i8 i8 u4 u4", (-(2**63), 60, 8), -8),
    ("bfi.b32", "u4 u4 u4 u4 u4", (0x123, 0xFFFF, 4, 8), 0xF23F),
    ("prmt.b32", "u4 u4 u4 u4", (0x83221100, 0x77665544, 0xB752), 0xFF775522),
    ("popc.b64", "u4 u8", (2**63 + 5,), 3),
    ("clz.b32", "u4 u4", (0x1234,), 19),
    ("cvt.s64.s32", "i8 i4", (-2,), -2),
    ("cvt.u64.u32", "u8 i4", (-2,), 2**32 - 2),
    ("cvt.s32.s8", "i4 u4", (0x180,), -128),
    ("cvt.u16.u32", "u2 u4", (0x12345,), 0x2345),
    ("cvt.rn.f32.s32", "f4 i4", (-(2**24) - 1,), -(2**24)),
    ("cvt.rp.f32.u32", "f4 u4", (2**24 + 1,), 2**24 + 2),
    ("cvt.rzi.s32.f32", "i4 f4", (-2.9,), -2),
    ("cvt.rzi.s32.f32", "i4 f4", (1e20,), 2**31 - 1),
    ("cvt.rzi.u32.f32", "u4 f4", (-3,), 0),
    ("cvt.rzi.s32.f32", "i4 f4", (NAN,), 0),
    ("cvt.rni.f32.f32", "f4 f4", (2.5,), 2),
    ("cvt.sat.f32.f32", "f4 f4", (NAN,), 0),
    ("cvt.rn.bf16.f32", "u2 u4", (0x3F808000,), 0x3F80),
    ("cvt.rn.bf16.f32", "u2 u4", (0x3F818000,), 0x3F82),
    ("cvt.rn.bf16.f32", "u2 u4", (0xFFFFFFFF,), 0x7FFF),
    ("cvt.rn.bf16x2.f32", "u4 f4 f4", (1, -2), 0x3F80C000),
    ("cvt.rna.tf32.f32", "u4 u4", (0xBF801000,), 0xBF802000),
    ("fma.rn.f32", "f4 f4 f4 f4", (1 + 2**-12, 1 + 2**-12, -1), 2**-11 + 2**-24),
    ("fma.rm.f32", "f4 f4 f4 f4", (-(2**-15), 2**-15, 1), 1 - 2**-24),
    ("max.f32", "f4 f4 f4", (NAN, -1), -1),
    ("max.NaN.f32", "f4 f4 f4", (NAN, -1), NAN),
    ("mul.f32", "f4 f4 f4", (2**-130, 2**20), 2**-110),
    ("mul.ftz.f32", "f4 f4 f4", (2**-130, 2**20), 0),
    ("ex2.approx.ftz.f32", "f4 f4", (-130,), 0),
    ("ex2.approx.ftz.f32", "f4 f4", (-INF,), 0),
    ("lg2.approx.f32", "f4 f4", (8,), 3),
    ("rcp.rn.f32", "f4 f4", (-0.0,), -INF),
    ("rsqrt.approx.f32", "f4 f4", (16,), 0.25),
    ("div.full.f32", "f4 f4 f4", (3, 4), 0.75),
    ("copysign.f32", "f4 f4 f4", (-1, 3), -3),
]


def evaluate(text, kinds, inputs, uniform):
    """Run `text` on registers 1, 2, ..., either loaded by each thread or set from immediates."""
    names = [f"{REGISTERS[kind]}{i}" for i, kind in enumerate(kinds)]
    arrays = [
        np.full(32, value, kind) for value, kind in zip((*inputs, 0), (*kinds[1:], kinds[0]), strict=True)
    ]
    lines = []
    for i, (name, array) in enumerate(zip(names[1:], arrays, strict=False)):
        bits = f"b{8 * array.itemsize} {name}"
        immediate = array.view(f"u{array.itemsize}")[0]
        lines.append(f"mov.{bits}, {immediate};" if uniform else f"ld.global.{bits}, [%e{i}];")
    lines.append(text.format(*names))
    lines.append(f"st.global.b{8 * arrays[-1].itemsize} [%e{len(inputs)}], {names[0]};")
    return run("\n".join(lines), *arrays)


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(("mnemonic", "kinds", "inputs", "expected"), CASES)
def test_an_instruction_gives_the_specified_value(mnemonic, kinds, inputs, expected, uniform):
    text = f"{mnemonic} {', '.join(['{}'] * (len(inputs) + 1))};"
    result = evaluate(text, kinds.split(), inputs, uniform)
    np.testing.assert_array_equal(result, np.full(32, expected, result.dtype))


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(
    ("comparison", "kind", "inputs", "expected"),
    [
        ("lt.s32", "i4", (-1, 0), True),
        ("lt.u32", "i4", (-1, 0), False),
        ("hs.u64", "u8", (2**63, 1), True),
        ("eq.s16", "i2", (-1, -1), True),
        ("ne.f32", "f4", (NAN, 0), False),
        ("neu.f32", "f4", (NAN, 0), True),
        ("ge.f32", "f4", (NAN, 0), False),
        ("geu.f32", "f4", (NAN, 0), True),
        ("leu.f32", "f4", (1, 0), False),
        ("nan.f32", "f4", (0, NAN), True),
        ("eq.ftz.f32", "f4", (2**-130, 0), True),
    ],
)
def test_comparisons_respect_signs_and_nan(comparison, kind, inputs, expected, uniform):
    text = f"setp.{comparison} %p0, {{1}}, {{2}}; selp.u32 {{0}}, 1, 0, %p0;"
    assert (evaluate(text, ["u4", kind, kind], inputs, uniform) == expected).all()


def test_setp_combines_both_of_its_results_with_a_predicate():
    body = """setp.ge.u32 %p0, %t, 16; setp.lt.and.u32 %p1|%p2, %t, 4, !%p0;
    selp.u32 %r0, 1, 0, %p1; @%p2 mov.u32 %r0, 2; st.global.u32 [%e0], %r0;"""
    assert run(body, np.zeros(32, np.uint32)).tolist() == [1] * 4 + [2] * 12 + [0] * 16


@pytest.mark.parametrize("table", [0x00, 0x1A, 0x80, 0xCA, 0xFE])
def test_lop3_returns_its_table_for_the_three_canonical_inputs(table):
    result = evaluate(f"lop3.b32 {{}}, {{}}, {{}}, {{}}, {table};", ["u4"] * 4, (0xF0, 0xCC, 0xAA), False)
    assert (result == table).all()


@pytest.mark.parametrize(("opcode", "expected"), [("add", 0x7_0000_0002), ("sub", 0x3_0000_0004)])
def test_a_carry_or_borrow_passes_to_the_next_word(opcode, expected):
    text = f"{opcode}.cc.u32 %r8, 3, {{1}}; {opcode}c.u32 %r9, 5, {{2}}; mov.b64 {{0}}, {{{{%r8, %r9}}}};"
    assert (evaluate(text, ["u8", "u4", "u4"], [2**32 - 1, 1], False) == expected).all()


def test_mov_packs_and_unpacks_with_the_low_part_first():
    text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, {1}; mov.b64 {0}, {{high, low, 0, low}}; }}"
    assert (evaluate(text, ["u8", "u4"], [0x11112222], False) == 0x2222000022221111).all()
