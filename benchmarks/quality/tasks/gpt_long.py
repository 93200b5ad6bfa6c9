"""The pre-training task at ten times the steps, where an early lead may fade."""

from functools import partial

from ..task import Task
from .gpt import pretrain

TASK = Task("GPT, 3,000 steps", partial(pretrain, steps=3000, windows=8), first_lr=1e-2, seeds=1)
