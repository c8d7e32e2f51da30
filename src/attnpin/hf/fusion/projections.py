"""Linear layers that take one input run as one product, in a pass without gradients."""

import ast
import inspect
import textwrap
from types import FunctionType
from typing import Any

from attnpin.compat.torch import DisableTorchFunction
from attnpin.invariance.leaves import Activate, Linear, Projected, lone_leaf
from attnpin.ops.decoding import gated_linear, joint_operands, linears


def takers_of_input(written: FunctionType) -> tuple[str, tuple[str, ...]]:
    """The name of a forward's input, and the children that it is given to.

    No children, unless it is only ever given to one as it is, or asked for its shape.
    """
    name = written.__code__.co_varnames[1]
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(written)))))
    except (OSError, SyntaxError):
        return name, ()
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    children, shapes = [], 0
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), child), [ast.Name(given)], []):
                children += [child] * (given == name)
            case ast.Attribute(ast.Name(given), "shape"):
                shapes += given == name
    is_plain = len(children) + shapes == len(uses) and 2 <= len(set(children)) == len(children)
    return name, tuple(children) * is_plain


def projected(module: Any, children: tuple[str, ...], x: Any) -> Any:
    """What a forward can take in place of its input `x`, or else `x`."""
    layers = list(map(module._modules.get, children))
    with DisableTorchFunction():
        if (operands := _operands(x, layers)) is None:
            return x
        return Projected(x.shape, dict(zip(layers, linears(*operands), strict=True)))


def gated_projection(activation: Any, gate: Any, up: Any, x: Any) -> Any:
    """`activation(gate(x)) * up(x)`, or None if those must be called."""
    with DisableTorchFunction():
        operands = _operands(x, [gate, up])
        if operands is None or operands[1][0].shape != operands[1][1].shape:
            return None
        leaf = lone_leaf(activation, Activate)
        return leaf and gated_linear(*operands, leaf.kind)


def _operands(x: Any, layers: list[Any]) -> Any:
    held = []
    for layer in layers:
        if lone_leaf(layer, Linear) is None:
            return None
        held.append(layer._parameters)
    return joint_operands(x, held)
