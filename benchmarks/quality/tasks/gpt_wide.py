"""The pre-training task at twelve times the width, where gradients have more small directions."""

from functools import partial

from ..task import Task
from .gpt import pretrain

TASK = Task(
    "GPT, 768 wide", partial(pretrain, steps=150, windows=8, width=768), first_lr=1e-3, seeds=1
)
