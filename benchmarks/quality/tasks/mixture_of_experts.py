"""Pre-training of a small Qwen3-MoE on the bytes of Python's standard library.

A batch has few tokens for so many experts, so some experts get none in a step.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from muon_adamw.tools.training.text import Text

from ..task import OptimizerClass, Scores, Task
from ..training import train

STEPS, WINDOWS, TEST_BATCHES = 300, 4, 16


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    text = Text()
    torch.manual_seed(seed)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        output_router_logits=True,
        use_cache=False,
    )
    model = Qwen3MoeForCausalLM(config)

    def loss(inputs: Tensor, targets: Tensor, balancing: float = 0.0) -> Tensor:
        output = model(input_ids=inputs)
        prediction = F.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
        return prediction + balancing * output.aux_loss

    optimizer = optimizer_class(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0.1)
    batches = ((x[:WINDOWS], y[:WINDOWS]) for x, y in text.batches("train", seed))
    train(model, optimizer, lambda: loss(*next(batches), config.router_aux_loss_coef), STEPS)
    with torch.no_grad():
        held_out = itertools.islice(text.batches("test", 0), TEST_BATCHES)
        return {"loss": torch.stack([loss(*batch) for batch in held_out]).mean().item()}


TASK = Task("Mixture of experts", run, first_lr=3e-3, packages=("transformers",))
