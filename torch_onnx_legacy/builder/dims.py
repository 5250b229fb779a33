"""Integers that are known only at run time, such as sizes along dynamic axes.

A `Dim` is a polynomial over symbols, in a normal form, and computes like a Python int. A result without symbols
is a plain int. `==` says whether two are the same for all inputs. An order comparison, `bool()` and `int()` give
the answer that holds for all inputs, or refuse the operator if there is none.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

from torch_onnx_legacy.builder.refusal import refuse

_INF = math.inf
_LONGEST_LABEL = 80
_MOST_MEMBERS, _MOST_AXES = 32, 64

_COMPOSITES: dict[str, Any] = {
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}

TRAIL: ContextVar[list[tuple[Any, str, Any]] | None] = ContextVar("trail", default=None)
"""Within a subgraph, the attributes to set back at its end: what it assumes holds only if it runs."""


def set_for_now(owner: Any, name: str, value: Any) -> None:
    """Set an attribute until the end of the subgraph that is being built, or for good outside one."""
    if (trail := TRAIL.get()) is not None:
        trail.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


class Symbol:
    """An integer that arithmetic cannot simplify: a leaf, or `floordiv`, `min`, `max` or `broadcast` of others."""

    __slots__ = ("axes", "example", "from_data", "high", "key", "kind", "label", "low", "operands")

    def __init__(self, key: str, kind: str = "leaf", operands: Sequence["Size"] = ()) -> None:
        self.key = key
        self.kind = kind
        self.operands = tuple(operands)
        self.low: float = 0
        self.high: float = _INF
        self.example: int | None = None
        self.label: str | None = None
        """Its text in the file's shapes."""
        symbols = [symbol for operand in operands for symbol in symbols_of(operand)]
        self.axes: frozenset[str] = frozenset(sorted({axis for symbol in symbols for axis in symbol.axes})[:_MOST_AXES])
        """The inputs' axes that it depends on, in words, and as many as a message can list."""
        self.from_data: bool = any(symbol.from_data for symbol in symbols)
        """Whether it was read from a tensor's elements."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: "Symbol") -> bool:
        return self.key < other.key

    def dim(self) -> "Dim":
        return Dim((((self,), 1),))


Term: TypeAlias = tuple[tuple[Symbol, ...], int]


class Dim:
    __slots__ = ("_hash", "symbol", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        symbols, factor = terms[0]
        self.symbol = symbols[0] if len(terms) == 1 and factor == 1 and len(symbols) == 1 else None
        """The symbol, if this is no more than that."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return label(self) or "?"

    def __add__(self, other: "Size") -> "Size":
        if type(other) is int and not other:
            return self
        return _polynomial((*self.terms, *_terms(other))) if isinstance(other, (int, Dim)) else NotImplemented

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, (int, Dim)):
            return NotImplemented
        if other == 1:
            return self
        return _polynomial((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if isinstance(other, (int, Dim)) else NotImplemented

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return _floor_divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: "Size") -> "Size":
        return other - other // self * self

    def __ge__(self, other: "Size") -> bool:
        if at_least(self, other):
            return True
        return False if at_least(other, self + 1) else refuse_dynamic(self, other)

    def __le__(self, other: "Size") -> bool:
        return not self >= other + 1

    def __gt__(self, other: "Size") -> bool:
        return self >= other + 1

    def __lt__(self, other: "Size") -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return at_least(self, 1) or at_least(-1, self) or refuse_dynamic(self)

    def __index__(self) -> NoReturn:
        refuse_dynamic(self)

    def __float__(self) -> NoReturn:
        refuse_dynamic(self)


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def refuse_dynamic(*sizes: Size) -> NoReturn:
    axes = sorted({axis for size in sizes for symbol in symbols_of(size) for axis in symbol.axes})
    if axes:
        refuse(
            f"It needs a number that is fixed at export, but this one follows {' and '.join(axes)}. Make that static."
        )
    refuse("It needs a number that is fixed at export, but this one depends on the inputs' values.")


def symbols_of(size: Size) -> list[Symbol]:
    return [symbol for symbols, _ in _terms(size) for symbol in symbols]


def axis_of(rank: int, dim: Any) -> int:
    """PyTorch's `dim` counted from the front. A 0-d tensor has the axis 0, as in PyTorch."""
    return int(dim) % (rank or 1)


def is_static(sizes: Iterable[Any]) -> bool:
    return all(map(int.__instancecheck__, sizes))


def total(sizes: Iterable[Size]) -> Size:
    """`sum` would sort the terms anew at each step."""
    return _polynomial(term for size in sizes for term in _terms(size))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def bounds(size: Size) -> tuple[float, float]:
    if isinstance(size, int):
        return size, size
    low = high = 0.0
    for symbols, factor in size.terms:
        ends: list[float] = [factor]
        for symbol in symbols:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in (symbol.low, symbol.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_least(size: Size, other: Size) -> bool:
    """Whether `size >= other` is certain."""
    if type(other) is int:
        if type(size) is int:
            return size >= other
        if type(size) is Dim and size.symbol and size.symbol.kind == "leaf":
            return size.symbol.low >= other
    return _never_negative(size - other, 3)


def _never_negative(size: Size, depth: int) -> bool:
    if (is_certain := bounds(size)[0] >= 0) or isinstance(size, int):
        return is_certain
    if any(len(symbols) > 1 for symbols, _ in size.terms) and _grows_from_zero(size):
        return True
    for symbols, factor in size.terms if depth and len(size.terms) <= 8 else ():  # The search is exponential.
        if len(symbols) != 1:
            continue
        symbol = symbols[0]
        rest = size - symbol.dim() * factor
        if symbol.kind in ("min", "max"):
            cases = (_never_negative(rest + operand * factor, depth - 1) for operand in symbol.operands)
            if (any if (symbol.kind == "max") == (factor > 0) else all)(cases):
                return True
        elif symbol.kind == "floordiv" and isinstance(divisor := symbol.operands[1], int):
            # divisor * symbol lies between dividend - divisor + 1 and dividend.
            nearest = symbol.operands[0] - (divisor - 1 if factor > 0 else 0)
            if _never_negative(rest * divisor + nearest * factor + divisor - 1, depth - 1):
                return True
    return False


def _grows_from_zero(size: Dim) -> bool:
    """Whether no term is negative once each symbol is counted from its least value, as in `(h - 2) * (w - 2)`."""
    if not any(symbol.low > 0 for symbol in symbols_of(size)) or any(s.low == -_INF for s in symbols_of(size)):
        return False
    shifted = total(factor * product(s.dim() + int(s.low) for s in symbols) for symbols, factor in size.terms)
    return all(factor >= 0 for _, factor in _terms(shifted))


def assume_at_least(size: Size, least: int) -> None:
    """Note a bound without which eager PyTorch would have raised."""
    if isinstance(size, int) or (size.symbol and size.symbol.kind == "leaf" and size.symbol.low >= least):
        return
    varying = [term for term in size.terms if term[0]]
    (symbols, factor), offset = varying[0], sum(factor for symbols, factor in size.terms if not symbols)
    if len(varying) == 1 and len(symbols) == 1 and factor > 0:
        symbol = symbols[0]
        if (low := -((offset - least) // factor)) > symbol.low:
            set_for_now(symbol, "low", low)
        if symbol.kind == "floordiv" and isinstance(divisor := symbol.operands[1], int):
            assume_at_least(symbol.operands[0], int(symbol.low) * divisor)


def example(size: Size) -> int | None:
    """The value on the example inputs, if it is known. Only for checks and hints, never for the file."""
    if type(size) is int:
        return size
    if type(size) is Dim and size.symbol:
        return size.symbol.example
    result = 0
    for symbols, factor in _terms(size):
        for symbol in symbols:
            if symbol.example is None:
                return None
            factor *= symbol.example
        result += factor
    return result


def leaves_of(size: Size) -> list[Symbol]:
    """The symbols that it is computed from, and that are computed from no others."""
    pending, seen = symbols_of(size), set()
    while pending:
        if (symbol := pending.pop()) not in seen:
            seen.add(symbol)
            pending += [inner for operand in symbol.operands for inner in symbols_of(operand)]
    return sorted(symbol for symbol in seen if symbol.kind == "leaf")


def evaluate(size: Size, known: dict[Symbol, int]) -> int:
    """Its value for these values of its leaves. A division by 0 gives 0."""
    for symbol in symbols_of(size):
        if symbol not in known:
            known[symbol] = _COMPOSITES[symbol.kind](*(evaluate(operand, known) for operand in symbol.operands))
    return sum(factor * math.prod(known[symbol] for symbol in symbols) for symbols, factor in _terms(size))


def label(size: Size) -> str | None:
    """The size in terms of the axes' names, if it follows from them alone."""
    if any(symbol.label is None for symbol in symbols_of(size)):
        return None
    parts = []
    for symbols, factor in reversed(_terms(size)):
        alone = len(symbols) == 1 and factor == 1
        names = [f"({s.label})" if s.kind == "floordiv" and not alone else str(s.label) for s in symbols]
        factors = [str(abs(factor))] * (abs(factor) != 1 or not names) + names
        parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
    text = " ".join(sorted(parts, key=lambda part: (part[2:].isdigit(), part))).removeprefix("+ ")
    return text if len(text) <= _LONGEST_LABEL or (isinstance(size, Dim) and size.symbol) else None


def minimum(a: Size, b: Size) -> Size:
    if at_least(a, b):
        return b
    return a if at_least(b, a) else _extreme(min, a, b)


def maximum(a: Size, b: Size) -> Size:
    if at_least(a, b):
        return a
    return b if at_least(b, a) else _extreme(max, a, b)


def ceil_divide(a: Size, b: Size) -> Size:
    """For a positive `b`."""
    return (a + b - 1) // b


def broadcast(a: Size, b: Size) -> Size:
    """The size that two sizes broadcast to. The result must become some tensor's size before it is used."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int):
        return a
    members = dict.fromkeys(member for size in (a, b) for member in _broadcast_members(size))
    # x[:n] broadcasts with a size of n only if it has that size, or one.
    kept = [size for size in members if not any(_is_cut_to(size, other) for other in members)]
    if len(kept) == 1:
        return kept[0]
    symbol = _composite("broadcast", sorted(kept, key=_key))
    symbol.low = min(bounds(size)[0] for size in kept)
    examples = {example(size) for size in kept}
    symbol.example = None if None in examples else next((size for size in examples if size != 1), 1)
    labels = {label(size) for size in kept}
    symbol.label = labels.pop() if len(labels) == 1 else None
    return symbol.dim()


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result = [*(longest := max(shapes, key=len))]
    for shape in shapes:
        for axis in range(-len(shape), 0) if shape is not longest else ():
            if shape[axis] is not result[axis]:
                result[axis] = broadcast(result[axis], shape[axis])
    return tuple(result)


def _broadcast_members(size: Dim) -> Sequence[Size]:
    """A long list stays whole, or a sum of many inputs would take quadratic time."""
    is_list = size.symbol and size.symbol.kind == "broadcast" and len(size.symbol.operands) < _MOST_MEMBERS
    return size.symbol.operands if size.symbol and is_list else (size,)


def _is_cut_to(size: Size, other: Size) -> bool:
    symbol = size.symbol if isinstance(size, Dim) else None
    if symbol is None or symbol.kind != "min" or other not in symbol.operands:
        return False
    return all(operand == other or at_least(operand, 1) for operand in symbol.operands)


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def _polynomial(terms: Iterable[Term]) -> Size:
    sums: dict[tuple[Symbol, ...], int] = {}
    for symbols, factor in terms:
        sums[symbols] = sums.get(symbols, 0) + factor
    kept = tuple(sorted(term for term in sums.items() if term[1]))
    return Dim(kept) if kept and kept[-1][0] else sums.get((), 0)


def _key(size: Size) -> str:
    return "+".join("*".join([str(factor), *(symbol.key for symbol in symbols)]) for symbols, factor in _terms(size))


def _composite(kind: str, operands: Sequence[Size]) -> Symbol:
    # A digest, since the text of a size that has passed through many layers grows exponentially.
    digest = hashlib.blake2b(",".join(map(_key, operands)).encode(), digest_size=12).hexdigest()
    return Symbol(f"{kind}:{digest}", kind, operands)


def _labelled(symbol: Symbol, pattern: str, labels: Sequence[str | None]) -> Dim:
    text = pattern.format(*labels)
    symbol.label = text if None not in labels and len(text) <= _LONGEST_LABEL else None
    return symbol.dim()


def _extreme(pick: Any, *operands: Size) -> Dim:
    symbol = _composite(pick.__name__, sorted(operands, key=_key))
    symbol.low, symbol.high = map(pick, zip(*map(bounds, operands)))
    examples = [example(operand) for operand in operands]
    symbol.example = None if None in examples else pick(examples)
    return _labelled(symbol, pick.__name__ + "({}, {})", [label(operand) for operand in symbol.operands])


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, Dim) and a == 1 and at_least(b, 0):
        return maximum(2 - b, 0)  # ONNX Runtime's optimizer takes 1 / b * c for c / b, also in integers.
    if isinstance(b, Dim):
        exact = _exact_quotient(a, b)
        return _quotient_symbol(a, b) if exact is None else exact
    if b < 0:
        return (-a) // -b
    whole = _polynomial((symbols, factor // b) for symbols, factor in _terms(a) if not symbols or factor % b == 0)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for symbols, factor in rest.terms if symbols))
    rest, b = _polynomial((symbols, factor // common) for symbols, factor in rest.terms), b // common
    for symbols, factor in _terms(rest):
        if factor == 1 and len(symbols) == 1 and symbols[0].kind == "floordiv":
            dividend, divisor = symbols[0].operands
            if isinstance(divisor, int) and isinstance(offset := rest - symbols[0].dim(), int):
                return whole + (dividend + offset * divisor) // (divisor * b)
    return whole + _quotient_symbol(rest, b)


def _exact_quotient(a: Size, b: Dim) -> Size | None:
    """Polynomial long division, where it leaves no remainder."""

    def leading(size: Size) -> Term:
        return max(_terms(size), key=lambda term: (len(term[0]), term[0]))

    quotient: Size = 0
    divisor_symbols, divisor_factor = leading(b)
    for _ in range(64):
        if a == 0:
            return quotient
        symbols, factor = leading(a)
        left = list(symbols)
        for symbol in divisor_symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        if factor % divisor_factor:
            return None
        step = _polynomial([(tuple(left), factor // divisor_factor)])
        quotient, a = quotient + step, a - step * b
    return None


def _quotient_symbol(a: Size, b: Size) -> Size:
    symbol = _composite("floordiv", (a, b))
    low, high = bounds(a)
    if isinstance(b, int):
        symbol.low, symbol.high = (end if math.isinf(end) else end // b for end in (low, high))
        if symbol.low == symbol.high:
            return int(symbol.low)
    elif low < 0 or bounds(b)[0] < 0:
        symbol.low = -_INF
    dividend, divisor = example(a), example(b)
    symbol.example = dividend // divisor if dividend is not None and divisor else None
    labels = [
        text if text is None or text.isidentifier() or text.isdigit() else f"({text})" for text in map(label, (a, b))
    ]
    return _labelled(symbol, "{}//{}", labels)
