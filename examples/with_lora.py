"""PEFT: LoRA factors go to Muon, and a fully trained copy of the head goes to AdamW."""

from peft import LoraConfig, get_peft_model
from toy_task import STEPS, WARMUP, batches, language_model, show
from transformers import get_cosine_schedule_with_warmup

from muon_adamw import MuonAdamW, route


def train(modules_to_save: tuple[str, ...] = ("lm_head",)) -> list[float]:
    config = LoraConfig(r=8, target_modules="all-linear", modules_to_save=list(modules_to_save))
    model = get_peft_model(language_model(), config)
    print(route(model))
    optimizer = MuonAdamW.from_model(model, lr=2e-2, weight_decay=0.0)
    scheduler = get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)

    losses = []
    for batch in batches():
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    show(train())
