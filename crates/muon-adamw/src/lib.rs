//! The hybrid Muon + AdamW optimizer.
