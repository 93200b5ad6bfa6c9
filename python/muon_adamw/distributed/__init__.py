"""The optimizer on many processes. docs/distributed.md describes what it does.

`cluster` decides whether a step involves other ranks, and `step` is that step. `layouts` says where
a parameter's elements are, `shards` makes work of the local ones, `agreement` keeps the ranks in
step, and `exchange` moves matrices to their owners and back, with `phases` for the arithmetic.
"""
