"""Target profiles: the opsets, operators and dtypes that a runtime supports. Nothing here imports torch."""
