"""The optimizer on many processes. docs/distributed.md describes what it does.

| Modules | Job |
|---|---|
| `driver`, `context`, `replicas`, `rendezvous` | Which ranks take part in a step |
| `ranks` | Their part in the step pipeline |
| `shardings`, `shards`, `blocks` | Where a parameter's elements are; buckets of the local ones |
| `agreement`, `description` | All ranks take a step, or none does |
| `schedule`, `instructions`, `routes`, `buffers` | One rank's part of the core's plan |
| `exchange`, `matrix_state`, `mean_squares` | Moves matrices to their owners and back |
"""
