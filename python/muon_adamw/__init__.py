"""The hybrid Muon + AdamW optimizer for PyTorch."""
