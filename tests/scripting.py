"""Compiles a test's model with TorchScript, so that the operator tests also run scripted.

TorchScript takes no lambda, no partial and no variable from a closure. So a function is first written out as a `def`,
from its own source, with the numbers, strings and dtypes that it refers to spelled as literals.
"""

import ast
import collections
import contextlib
import copy
import functools
import inspect
import linecache
import math
import types
import warnings

import torch


class _Inexpressible(Exception):
    pass


def compiled(model, args):
    """The scripted model, and how many of its returned cases were left out. None if TorchScript takes none of it."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        if not isinstance(model, torch.nn.Module):
            return _compiled_function(model, args)
        module = torch.jit._script.script(copy.deepcopy(model).eval())
        if module._c._has_method("forward"):  # An LSTM's is overloaded.
            return module, 0
    return None


def _compiled_function(function, args):
    """A function that returns many cases keeps those that compile."""
    names = {"torch": torch, "Tensor": torch.Tensor, "math": math}
    parameters, (*steps, last) = _source(function, len(args), names)
    signature = ", ".join(f"{name}: {_annotation(arg)}" for name, arg in zip(parameters, args, strict=True))
    definition = ast.parse(f"def model({signature}): pass").body[0]

    def attempt(result):
        definition.body, unit = [*steps, ast.Return(result)], torch._C.CompilationUnit()
        with contextlib.suppress(RuntimeError):
            unit.define(ast.unparse(definition) + "\n", lambda name: _resolved(name, names))
            return unit.model
        return None

    if (whole := attempt(last.value)) is not None:
        return whole, 0
    cases = [case.value if isinstance(case, ast.Starred) else case for case in last.value.elts]
    kept = [case for case in cases if attempt(case)]
    part = attempt(ast.Tuple(kept))
    return (part, len(cases) - len(kept)) if kept and part is not None else None


def _resolved(dotted, names):
    first, *rest = dotted.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, names.get(first))


def _annotation(arg):
    if isinstance(arg, (list, tuple)):
        return f"List[{_annotation(arg[0])}]" if isinstance(arg, list) else f"Tuple[{', '.join(map(_annotation, arg))}]"
    return "Tensor" if isinstance(arg, torch.Tensor) else type(arg).__name__


def _source(function, count, names):
    """The parameters' names and the statements."""
    if not isinstance(function, types.FunctionType) or function.__module__.startswith("torch"):
        parameters = [f"x{index}" for index in range(count)]
        call = _call(function, [ast.Name(name) for name in parameters], [], names)
        return parameters, [ast.Return(call)]
    node = copy.deepcopy(_definition(function))
    parameters = [argument.arg for argument in node.args.args[:count]]
    rest = [f"x{index}" for index in range(len(parameters), count)]
    if node.args.vararg:
        node = _Binder({node.args.vararg.arg: ast.parse(f"({', '.join(rest)},)", mode="eval").body}).visit(node)
        parameters += rest
    found = inspect.getclosurevars(function)
    defaults = {n: p.default for n, p in inspect.signature(function).parameters.items() if p.default is not p.empty}
    local = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)} | {*parameters}
    scope = {**function.__globals__, **found.nonlocals, **defaults}
    speller = _Speller({name: value for name, value in scope.items() if name not in local}, names)
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    return parameters, [ast.fix_missing_locations(speller.visit(statement)) for statement in body]


@functools.cache
def _definitions(file):
    by_line = collections.defaultdict(list)
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, (ast.Lambda, ast.FunctionDef)):
            by_line[node.lineno].append(node)
    return by_line


def _definition(function):
    """Of several on a line, the smallest that holds all of the function's instructions."""
    code = function.__code__
    places = [(line, column) for line, _, column, end in code.co_positions() if column or end]
    holds = [
        node
        for node in _definitions(code.co_filename)[code.co_firstlineno]
        if all((node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset) for place in places)
    ]
    return max(holds, key=lambda node: node.col_offset)


def _call(function, args, keywords, names):
    if isinstance(function, functools.partial):
        given = [ast.keyword(name, _literal(value, names)) for name, value in function.keywords.items()]
        return _call(function.func, [*(_literal(x, names) for x in function.args), *args], given + keywords, names)
    if getattr(torch.Tensor, getattr(function, "__name__", ""), None) is function:
        return ast.Call(ast.Attribute(args[0], function.__name__), args[1:], keywords)
    if getattr(function, "__name__", None) == "<lambda>":
        parameters, [result] = _source(function, len(args), names)
        if keywords:
            raise _Inexpressible
        return _Binder(dict(zip(parameters, args))).visit(result.value)
    return ast.Call(_literal(function, names), args, keywords)


def _literal(value, names):
    if isinstance(value, (list, tuple)):
        return (ast.List if isinstance(value, list) else ast.Tuple)([_literal(item, names) for item in value])
    if isinstance(value, float) and not math.isfinite(value):
        return ast.parse(f"float('{value}')", mode="eval").body
    if value is None or isinstance(value, (bool, int, float, str, torch.dtype)):
        return ast.parse(repr(value), mode="eval").body
    if isinstance(value, torch.Tensor) and 0 < value.numel() <= 200 and not value.is_complex():
        keywords = [ast.keyword("dtype", _literal(value.dtype, names))]
        return ast.Call(_literal(torch.tensor, names), [_literal(value.tolist(), names)], keywords)
    if not callable(value) and not isinstance(value, types.ModuleType):
        raise _Inexpressible
    names[name := f"name{len(names)}"] = value
    return ast.Name(name)


class _Binder(ast.NodeTransformer):
    def __init__(self, expressions):
        self._expressions = expressions

    def visit_Name(self, node):
        return copy.deepcopy(self._expressions.get(node.id, node))


class _Speller(ast.NodeTransformer):
    """Spells out what a function takes from outside itself."""

    def __init__(self, scope, names):
        self._scope, self._names = scope, names

    def _value(self, node):
        """The value of an expression that needs none of the model's arguments."""
        return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "", "eval"), dict(self._scope))

    def visit(self, node):
        if isinstance(node, ast.expr) and not isinstance(node, (ast.Constant, ast.Starred, ast.Slice, ast.Call)):
            has_call = any(isinstance(inner, (ast.Call, ast.Slice)) for inner in ast.walk(node))
            with contextlib.suppress(NameError):
                if not has_call and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                    value = self._value(node)
                    if not callable(value) and not isinstance(value, types.ModuleType):
                        return _literal(value, self._names)
        return super().visit(node)

    def visit_Name(self, node):
        is_own = node.id not in self._scope or node.id in ("torch", "math")
        return node if is_own else _literal(self._scope[node.id], self._names)

    def _spread(self, items):
        """With the items of a starred tuple in its place."""
        spelled = [self.visit(item) for item in items]
        opened = (isinstance(x, ast.Starred) and getattr(x.value, "elts", None) for x in spelled)
        return [x for item, inner in zip(spelled, opened) for x in (inner if isinstance(inner, list) else [item])]

    def visit_Tuple(self, node):
        return ast.Tuple(self._spread(node.elts))

    def visit_Return(self, node):
        """A returned list may mix tensors with tuples and numbers, which only a tuple can in TorchScript."""
        return ast.Return(self.visit_Tuple(node.value) if isinstance(node.value, ast.List) else self.visit(node.value))

    def visit_Call(self, node):
        keywords = [ast.keyword(keyword.arg, self.visit(keyword.value)) for keyword in node.keywords if keyword.arg]
        for options in (self._value(keyword.value) for keyword in node.keywords if not keyword.arg):
            keywords += [ast.keyword(name, _literal(value, self._names)) for name, value in options.items()]
        if isinstance(node.func, ast.Name) and node.func.id in self._scope:
            return _call(self._scope[node.func.id], self._spread(node.args), keywords, self._names)
        if isinstance(node.func, ast.Name) and node.func.id == "getattr":
            return ast.Attribute(self.visit(node.args[0]), self._value(node.args[1]))
        return ast.Call(self.visit(node.func), self._spread(node.args), keywords)

    def visit_ListComp(self, node):
        """One over a table of cases is written out case by case, since their types may differ."""
        bound = [n.id for loop in node.generators for n in ast.walk(loop.target) if isinstance(n, ast.Name)]
        row = ast.Tuple([ast.Name(name, ast.Load()) for name in bound], ast.Load())
        try:
            cases = self._value(ast.ListComp(row, node.generators))
        except NameError:
            return self.generic_visit(node)
        scopes = ({**self._scope, **dict(zip(bound, case))} for case in cases)
        return ast.Tuple([_Speller(scope, self._names).visit(copy.deepcopy(node.elt)) for scope in scopes])

    def visit_GeneratorExp(self, node):
        return self.visit_ListComp(node)

    def visit_DictComp(self, node):
        return self.visit_ListComp(ast.ListComp(node.value, node.generators))
