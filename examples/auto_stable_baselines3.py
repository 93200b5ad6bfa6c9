"""PPO from stable-baselines3 on CartPole, with a learning rate that falls linearly."""

from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from toy_task import train_and_resume

import muon_adamw

TIMESTEPS = 256


class SaveHalfway(BaseCallback):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps == TIMESTEPS // 2:
            self.model.save(self.path)

    def _on_step(self) -> bool:
        return True


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    environment, path = gymnasium.make("CartPole-v1"), folder / "halfway.zip"
    if resume:
        agent = PPO.load(path, environment, device="cpu")
    else:
        agent = PPO(
            "MlpPolicy",
            environment,
            policy_kwargs={"optimizer_class": muon_adamw.AutoMuonAdamW},  # was torch.optim.AdamW
            learning_rate=lambda remaining: 3e-4 * (0.1 + 0.9 * remaining),
            n_steps=64,
            n_epochs=4,
            seed=0,
            device="cpu",
            verbose=1,
        )
    agent.learn(TIMESTEPS - agent.num_timesteps, SaveHalfway(path), reset_num_timesteps=False)
    return agent.policy


if __name__ == "__main__":
    train_and_resume(train)
