"""The optimizer on many processes. docs/distributed.md describes what it does.

`context` decides whether a step involves other ranks, and `ranks` is their part in the step
pipeline. `shardings` says where a parameter's elements are, `shards` makes buckets of the local
ones, `agreement` keeps the ranks in step, and `exchange` moves matrices to their owners and back.
"""
