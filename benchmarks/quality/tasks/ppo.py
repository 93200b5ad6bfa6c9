"""The PPO of stable-baselines3 on CartPole, stopped before the return reaches its ceiling."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from ..task import OptimizerClass, Scores, Task

ENVIRONMENT, TRANSITIONS, EPISODES = "CartPole-v1", 6144, 32


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    agent = PPO(
        "MlpPolicy",
        make_vec_env(ENVIRONMENT, n_envs=8, seed=seed),
        learning_rate=lr,
        n_steps=128,
        # The library sets this `eps` by itself only for `torch.optim.Adam`.
        policy_kwargs={"optimizer_class": optimizer_class, "optimizer_kwargs": {"eps": 1e-5}},
        seed=seed,
        device="cpu",
    ).learn(TRANSITIONS)
    unseen = make_vec_env(ENVIRONMENT, n_envs=EPISODES, seed=10_000)
    mean, _ = evaluate_policy(agent, unseen, EPISODES, deterministic=False)
    return {"return": float(mean)}


TASK = Task(
    "PPO",
    run,
    first_lr=1e-3,
    metric="return",
    higher_is_better=True,
    packages=("stable-baselines3", "gymnasium"),
)
