optimizer:
  _target_: muon_adamw.AutoMuonAdamW  # was torch.optim.AdamW
  lr: 0.01
  betas: [0.9, 0.95]
  weight_decay: 0.1
scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  T_max: 20
