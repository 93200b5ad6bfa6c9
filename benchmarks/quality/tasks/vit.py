"""A small vision transformer from timm, from scratch on Fashion-MNIST."""

import torch
from timm.models.vision_transformer import VisionTransformer
from timm.optim import param_groups_weight_decay
from torch.nn import functional as F

from ..data.fashion_mnist import fashion_mnist
from ..task import OptimizerClass, Scores, Task
from ..training import classification_scores, shuffled_batches, train

STEPS, BATCH, HELD_OUT = 300, 32, 3000


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    images, labels = fashion_mnist("train")
    torch.manual_seed(seed)
    model = VisionTransformer(
        img_size=28, patch_size=7, in_chans=1, num_classes=10, embed_dim=64, depth=2, num_heads=2
    )
    optimizer = optimizer_class(param_groups_weight_decay(model, weight_decay=0.05), lr=lr)
    batches = shuffled_batches(len(images), BATCH, seed)
    losses = (F.cross_entropy(model(images[batch]), labels[batch]) for batch in batches)
    train(model, optimizer, losses.__next__, STEPS)
    return classification_scores(model, *(part[:HELD_OUT] for part in fashion_mnist("t10k")))


TASK = Task("ViT", run, first_lr=3e-3, packages=("timm",))
