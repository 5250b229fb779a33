"""Fits nodes to a target that has only some forms of its operators, as NPU compilers and mobile runtimes do.

`search.py` tries rules until every node has a form that the target's profile lists. A tensor that the target cannot
hold, such as one of six axes or of bools, is *virtual*: a node makes it from a tensor that the target can hold, and the
rules for its users read that one. `finishing.py` refuses whatever is left that the target cannot have.
"""
