"""Sizes, views, joins and lists of tensors: operators that move elements without computing on them."""
