"""PTX text to declarations and a flat list of instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .errors import UnsupportedError

DTYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"))
    for bits in (8, 16, 32, 64)
} | {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\b[^\n]*", re.DOTALL | re.MULTILINE)
STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]*);)")
INSTRUCTION = re.compile(r"(?:@(!?[%$\w]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][$\w]*")
VARIABLE = re.compile(
    r"(\.extern\s+)?\.(param|shared|local|global|const)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+"
    r"(?:\.ptr\s+(?:\.[a-z]+\s+)*\d+\s+)?([$\w]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*))?"
)
CARRY = "%carry"  # the flag that .cc sets, as a register
TAKE_CARRY = ("addc", "subc", "madc")
NO_DESTINATION = {"bar", "barrier", "bra"}


class Variable(NamedTuple):
    name: str
    space: str  # param, shared, dynamic (shared, sized at launch), local, global or const
    alignment: int
    size: int
    initial: bytes


class Instruction(NamedTuple):
    line: int
    text: str
    guard: str | None  # a predicate, perhaps after "!"
    opcode: str
    modifiers: list[str]
    operands: list[str]
    reads: list[str]  # registers; a guarded write also reads, since some lanes keep their value
    writes: list[str]


@dataclass
class Source:
    name: str
    target: str
    most_threads: int
    variables: list[Variable]
    registers: dict[str, np.dtype] = field(default_factory=lambda: {CARRY: DTYPES["pred"]})
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def parse(ptx):
    text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    entries = list(re.finditer(r"\.entry\s+([$\w]+)([^{]*)\{", text))
    if len(entries) != 1:
        raise UnsupportedError(f"expected one .entry, found {len(entries)}")
    entry = entries[0]
    bounds = re.search(r"\.(?:max|req)ntid\s+(\d+)", entry[2])
    source = Source(
        name=entry[1],
        target=re.search(r"\.target\s+(\w+)", text)[1],
        most_threads=int(bounds[1]) if bounds else 1024,
        variables=[
            *(found for found in _variables(text[: entry.start()]) if found.space not in ("param", "local")),
            *_variables(entry[2]),
        ],
    )
    _parse_body(text, entry.end(), source)
    return source


def _variables(text):
    for external, space, alignment, kind, name, count, values in VARIABLE.findall(text):
        dtype = DTYPES[kind]
        initial = np.array([literal(value.strip(), dtype) for value in values.split(",") if value], dtype)
        space = "dynamic" if external and space == "shared" else space
        size = dtype.itemsize * int(count or 1)
        yield Variable(name, space, int(alignment or dtype.itemsize), size, initial.tobytes())


def literal(text, dtype):
    """An immediate operand as a scalar. 0f and 0d give a float's bits."""
    if text[:2].lower() in ("0f", "0d"):
        size = 4 if text[1] in "fF" else 8
        value = np.dtype(f"u{size}").type(int(text[2:], 16)).view(f"f{size}")
        return value.astype(dtype) if dtype.kind == "f" else value.view(dtype)
    if dtype.kind == "f":
        return dtype.type(text)
    return np.uint64(int(text.rstrip("U"), 0) % 2**64).astype(dtype)


def _parse_body(text, position, source):
    scopes = [{}]  # for each open brace, its registers' names as written -> names unique in the kernel
    line, counted = 1, 0
    while scopes:
        match = STATEMENT.match(text, position)
        if not match:
            raise UnsupportedError(f"the kernel's body does not close after line {line}")
        brace, label, statement = match.groups()
        start, position = match.start(match.lastindex), match.end()
        line, counted = line + text.count("\n", counted, start), start
        if brace == "{":
            scopes.append({})
        elif brace:
            scopes.pop()
        elif label:
            source.labels[label] = len(source.instructions)
        elif statement.startswith(".reg"):
            kind, names = re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.DOTALL).groups()
            for stem, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    unique = scopes[-1][name] = f"{name}${position}" if len(scopes) > 1 else name
                    source.registers[unique] = DTYPES[kind.replace("s", "u")]
        elif statement.startswith("."):
            source.variables += _variables(statement)
        elif statement:
            source.instructions.append(_instruction(statement, line, scopes, source.registers))


def _instruction(statement, line, scopes, registers):
    def rename(match):
        return next((scope[match[0]] for scope in reversed(scopes) if match[0] in scope), match[0])

    def named(text):
        return [name for name in NAME.findall(text) if name in registers]

    guard, mnemonic, rest = INSTRUCTION.match(statement).groups()
    if len(scopes) > 1:
        guard, rest = guard and NAME.sub(rename, guard), NAME.sub(rename, rest)
    opcode, *modifiers = mnemonic.split(".")
    operands = ["".join(operand.split()) for operand in OPERAND.findall(rest)]
    has_destination = bool(operands) and opcode not in NO_DESTINATION and operands[0][0] != "["
    writes = named(operands[0]) if has_destination else []
    reads = named(" ".join([guard or "", *operands[has_destination:]]))
    reads += [CARRY] * (opcode in TAKE_CARRY)
    writes += [CARRY] * ("cc" in modifiers)
    if guard or opcode == "wgmma":
        reads += writes
    return Instruction(line, " ".join(statement.split()), guard, opcode, modifiers, operands, reads, writes)
