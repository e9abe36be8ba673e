"""Runs branch-free PTX in NumPy, one instruction at a time for all threads together.

It checks what an interpreter of the kernel's source cannot: layouts, shuffles, vector accesses and inline PTX.
Every access must be aligned, in bounds, and free of races, both between tiles and between one tile's threads.
"""

import collections
import operator
import re

import jax.numpy as jnp
import numpy as np

THREADS = 128
_SHARED_BYTES = 4096
_BUFFER_BITS = 40  # An address is a buffer's number and, in these low bits, a byte's.

_OPERATORS = {"add": np.add, "sub": np.subtract, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_OPERATORS |= {"abs": np.abs, "neg": np.negative, "not": np.invert}
_OPERATORS |= {"sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "rcp": np.reciprocal, "rem": np.fmod}


class Fault(AssertionError):
    """The kernel did what a GPU would trap on, or what would make its result depend on timing."""


def emulate(ptx, buffers, tiles, origins=None):
    """Runs these tiles in place. `buffers[i]` is parameter `i`'s array from element `origins[i]` on."""
    machine = _Machine(buffers, tiles, origins or [0] * len(buffers))
    body = re.sub(r"//.*|^\s*\.loc\s.*|^\$L\w+:|DONE:", "", ptx[ptx.index(".entry") :], flags=re.MULTILINE)
    with np.errstate(all="ignore"):
        for statement in body[body.index("{") + 1 : body.index("ret;")].split(";"):
            statement = statement.lstrip("{} \t\n")
            if statement and not statement.startswith("."):
                machine.execute(statement.strip())
    machine.check_races()


def _dtype(name):
    special = {"pred": bool, "bf16": jnp.bfloat16}
    return np.dtype(special.get(name) or {"b": "uint", "u": "uint", "s": "int", "f": "float"}[name[0]] + name[1:])


def _names(operand):
    return operand.strip("{} ").replace(",", " ").split()


def _compare(name, x, y):
    unordered = np.isnan(x) | np.isnan(y)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    return np.where(unordered, name.endswith("u"), getattr(operator, name[:2])(x, y))


def _flushed(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x)


class _Machine:
    def __init__(self, buffers, tiles, origins):
        self.memory = [buffer.view(np.uint8) for buffer in buffers]
        self.origins = [origin * buffer.itemsize for origin, buffer in zip(origins, buffers)]
        self.memory.append(np.zeros(len(tiles) * _SHARED_BYTES, np.uint8))
        self.origins.append(0)
        self.threads = np.arange(len(tiles) * THREADS)
        self.active = np.ones(len(self.threads), bool)
        self.registers = {}
        self.unset = np.full(len(self.threads), 0x7FC1_7FC1_7FC1_7FC1, np.uint64)  # NaNs, so that using it shows.
        self.write("%tid.x", self.threads % THREADS)
        self.write("%ctaid.x", np.repeat(tiles, THREADS))
        self.write("global_smem", np.zeros_like(self.threads))
        self.accesses = collections.defaultdict(list)
        self.instructions = self.barriers = 0

    def read(self, operand, type_):
        if operand.startswith("!"):
            return ~self.read(operand[1:], type_)
        if operand.startswith("%") or operand in self.registers:
            bits = self.registers.get(operand, self.unset)
        else:
            number = int(operand[2:], 16) if operand.startswith("0f") else int(operand.rstrip("U"), 0)
            bits = np.full(len(self.threads), number % 2**64, np.uint64)
        dtype = _dtype(type_)
        return bits != 0 if type_ == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, register, values):
        bits = values if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}")
        self.registers[register] = np.where(
            self.active, bits.astype(np.uint64), self.registers.get(register, self.unset)
        )

    def execute(self, statement):
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
        self.active = self.read(guard, "pred") if guard else np.ones(len(self.threads), bool)
        self.instructions += 1
        name, *modes = opcode.split(".")
        operands = [operand.strip() for operand in re.findall(r"\{.*?\}|[^,\s][^,]*", rest)]
        if name == "bar":
            self.barriers += 1
        elif name == "elect":
            self.write(operands[0].split("|")[1], self.threads % 32 == 0)
        elif name == "ld" and modes[0].startswith("param"):
            number = int(re.search(r"param_(\d+)", operands[1])[1])
            self.write(operands[0], np.full(len(self.threads), (number + 1) << _BUFFER_BITS))
        elif name in ("ld", "st"):
            self.transfer(name == "st", modes, *(operands if name == "st" else operands[::-1]))
        elif name == "mov" and "{" in rest:
            self.repack(modes[-1], *operands)
        elif name not in ("fence", "prefetch", "bra"):  # The only branch goes around the prefetches.
            self.write(operands[0], self.compute(name, modes, operands[1:]))

    def repack(self, type_, target, source):
        parts = _names(target if "{" in target else source)
        bits = int(type_[1:]) // len(parts)
        if "{" in target:
            whole = self.read(source, type_)
            for i, part in enumerate(parts):
                self.write(part, (whole >> bits * i).astype(f"uint{bits}"))
        else:
            self.write(target, sum(self.read(x, f"b{bits}").astype(np.uint64) << bits * i for i, x in enumerate(parts)))

    def compute(self, name, modes, operands):
        type_ = modes[-1]
        if name == "cvt" and modes[-2].endswith("x2"):
            pair = np.stack([self.read(operand, type_) for operand in operands[::-1]], 1)
            return pair.astype(_dtype(modes[-2].removesuffix("x2"))).view(np.uint32)[:, 0]
        if type_.endswith("x2"):
            return self.compute_pair(name, modes, operands)
        args = [self.read(operand, type_) for operand in operands]
        if "ftz" in modes:
            args = list(map(_flushed, args))
        x, dtype = args[0], _dtype(type_)
        is_float = dtype.kind not in "iub"
        match name:
            case "min" if "xorsign" in modes:
                return np.minimum(np.abs(x), np.abs(args[1])) * np.copysign(1, x) * np.copysign(1, args[1])
            case "max" if "relu" in modes:
                return np.maximum(np.maximum(*args), 0)
            case "max" | "min":
                return getattr(np, f"{name}imum" if "NaN" in modes else f"f{name}")(*args)
            case "fma":
                return (x.astype(np.float64) * args[1].astype(np.float64) + args[2].astype(np.float64)).astype(dtype)
            case "mul" | "mad":
                if "wide" in modes or "hi" in modes:
                    wide = f"{type_[0]}{16 * dtype.itemsize}"
                    product = x.astype(_dtype(wide)) * args[1].astype(_dtype(wide))
                    product, type_ = (product >> 8 * dtype.itemsize, type_) if "hi" in modes else (product, wide)
                else:
                    product = x * args[1]
                return product + self.read(operands[2], type_) if name == "mad" else product
            case "div":
                return x * _flushed(1 / args[1]) if "approx" in modes else x / args[1] if is_float else x // args[1]
            case "shl" | "shr":
                return (np.left_shift if name == "shl" else np.right_shift)(x, args[1])
            case "bfe":
                spare = 8 * dtype.itemsize - args[2]
                return x << (spare - args[1]) >> spare
            case "bfi":
                field = ((1 << args[3]) - 1) << args[2]
                return args[1] & ~field | x << args[2] & field
            case "prmt":
                pool = np.stack(args[:2], 1).view(np.uint8)
                choices = args[2][:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
                chosen = np.take_along_axis(pool, choices & 7, 1)
                return np.where(choices > 7, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0]
            case "dp4a":
                factors = (x.view(np.uint8).astype(np.uint32) * args[1].view(np.uint8)).reshape(-1, 4)
                return factors.sum(1, dtype=np.uint32) + args[2]
            case "copysign":
                return np.copysign(args[1], x)
            case "setp":
                holds = _compare(modes[0], x, args[1])
                return _OPERATORS[modes[1]](holds, self.read(operands[2], "pred")) if operands[2:] else holds
            case "selp":
                return np.where(self.read(operands[2], "pred"), x, args[1])
            case "cvt":
                target = _dtype(modes[-2])
                x = np.rint(x) if "rni" in modes else np.floor(x) if "rmi" in modes else x
                if is_float and target.kind in "iu":
                    x = np.clip(np.nan_to_num(x.astype(np.float64)), np.iinfo(target).min, np.iinfo(target).max)
                return x.astype(target)
            case "shfl":
                assert modes[1] in ("bfly", "idx") and (args[2] == 31).all()
                return x[self.threads ^ args[1] if modes[1] == "bfly" else self.threads & ~31 | args[1] & 31]
            case "redux":
                fold = {"max": np.maximum, "min": np.minimum, "add": np.add}[modes[1]]
                return np.repeat(fold.reduce(x.reshape(-1, 32), 1, dtype), 32)
            case "cvta" | "mov":
                return x
        return _OPERATORS[name](*args)

    def compute_pair(self, name, modes, operands):
        """Arithmetic on two floats in one register."""
        half = _dtype(modes[-1].removesuffix("x2"))
        bits = 16 * half.itemsize
        args = [self.read(operand, f"b{bits}").view(half).astype(np.float64) for operand in operands]
        result = args[0] * args[1] + args[2] if name == "fma" else {**_OPERATORS, "mul": np.multiply}[name](*args)
        return result.astype(half).view(f"uint{bits}")

    def transfer(self, is_store, modes, address, registers):
        base, _, offset = address.strip("[] ").partition("+")
        type_, addresses = modes[-1], self.read(base.strip(), "s64") + int(offset or 0)
        if modes[0] != "global":
            assert modes[0].startswith("shared")
            addresses = addresses + self.threads // THREADS * _SHARED_BYTES + (len(self.memory) << _BUFFER_BITS)
        addresses = addresses[self.active]
        registers, dtype = _names(registers), _dtype(type_)
        size = len(registers) * dtype.itemsize
        if (addresses % size).any():
            raise Fault("misaligned access")
        data = np.zeros((len(self.threads), len(registers)), dtype)
        if is_store:
            data = np.stack([self.read(register, type_) for register in registers], 1)
        for number in np.unique(addresses >> _BUFFER_BITS) - 1:
            here = addresses >> _BUFFER_BITS == number + 1
            threads, memory = self.threads[self.active][here], self.memory[number]
            places = (addresses[here] % 2**_BUFFER_BITS - self.origins[number])[:, None] + np.arange(size)
            if places.min() < 0 or places.max() >= memory.size:
                raise Fault("access out of bounds")
            if is_store:
                memory[places] = data.view(np.uint8)[threads]
                if (memory[places] != data.view(np.uint8)[threads]).any():
                    raise Fault("threads race to store different values")
            data.view(np.uint8)[threads] = memory[places]
            facts = places, threads[:, None], self.instructions, self.barriers, is_store
            self.accesses[number].append(np.stack(np.broadcast_arrays(*facts)).reshape(len(facts), -1))
        if not is_store:
            for register, values in zip(registers, data.T):
                self.write(register, np.ascontiguousarray(values))

    def check_races(self):
        def varies(values, groups):
            """For each access, whether its group has several values."""
            least, most = np.full(groups.max() + 1, values.max()), np.zeros(groups.max() + 1, values.dtype)
            np.minimum.at(least, groups, values)
            np.maximum.at(most, groups, values)
            return (least != most)[groups]

        for accesses in self.accesses.values():
            place, thread, instruction, barriers, is_store = np.concatenate(accesses, 1)
            if (is_store & varies(thread // THREADS, place)).any():
                raise Fault("tiles race")
            between_barriers = place * (self.barriers + 1) + barriers
            if (is_store & varies(thread, between_barriers) & varies(instruction, between_barriers)).any():
                raise Fault("threads race")
