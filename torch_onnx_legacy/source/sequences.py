"""Operators on a list of tensors whose length is known only at run time. Its tensors have one dtype and one rank.

None of them changes a list: each gives a new one. A Python number is held as a 0-d tensor.
"""

from torch_onnx_legacy.source.graph import Operator

OF = Operator("sequence::of")
"""(a Python list or such a list, dtype, rank): the list in the form in which it can enter or leave a block."""
PIECES = Operator("sequence::pieces")
"""(tensor, axis, size, fewest pieces): as `split` cuts it, or as `unbind` does if the size is None."""
SPLIT = Operator("sequence::split")
"""(tensor, axis, a list of the pieces' sizes)"""
LENGTH = Operator("sequence::length")
"""(list)"""
AT = Operator("sequence::at")
"""(a Python list or such a list, index)"""
INSERT = Operator("sequence::insert")
"""(list, tensor, index from 0 to the length, or None for the end)"""
ERASE = Operator("sequence::erase")
"""(list, index)"""
PUT_BACK = Operator("sequence::put_back")
"""As INSERT, for an item that has been erased from the list and then written in place, with no other write between."""
EXTEND = Operator("sequence::extend")
"""(list, other list, first index in the other, count, step)"""
CAT = Operator("sequence::cat")
"""(list, axis)"""
STACK = Operator("sequence::stack")
"""(list, axis)"""

SHARING = frozenset((OF, PIECES, SPLIT, AT, INSERT, ERASE, PUT_BACK, EXTEND))
"""Their results share memory with their arguments."""
