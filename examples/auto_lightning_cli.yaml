seed_everything: 0
optimizer:
  class_path: muon_adamw.AutoMuonAdamW  # was torch.optim.AdamW
  init_args:
    lr: 0.01
    betas: [0.9, 0.95]
    weight_decay: 0.1
lr_scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args:
    T_max: 4
trainer:
  max_epochs: 4
  devices: 1
  gradient_clip_val: 1.0
  logger: false
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        filename: "{epoch}"
        save_top_k: -1
