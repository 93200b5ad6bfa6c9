"""Times the step and checks its accuracy, for `muon-adamw benchmark` and `make benchmark`."""
