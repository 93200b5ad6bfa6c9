"""Fine-tuning of a ResNet-18 from ImageNet weights on Fashion-MNIST."""

import timm
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.fashion_mnist import fashion_mnist
from ..task import OptimizerClass, Scores, Task
from ..training import classification_scores, shuffled_batches, train

STEPS, BATCH, SIDE, HELD_OUT = 40, 16, 64, 600


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    images, labels = fashion_mnist("train")
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10)

    def predict(batch: Tensor) -> Tensor:
        return model(F.interpolate(batch, size=SIDE, mode="bilinear"))

    optimizer = optimizer_class(model.parameters(), lr=lr, fused=True)
    batches = shuffled_batches(len(images), BATCH, seed)
    losses = (F.cross_entropy(predict(images[batch]), labels[batch]) for batch in batches)
    train(model, optimizer, losses.__next__, STEPS, clip=False)
    return classification_scores(predict, *(part[:HELD_OUT] for part in fashion_mnist("t10k")))


TASK = Task("ResNet-18, fine-tuning", run, first_lr=3e-3, seeds=1, packages=("timm",))
