"""Rules for the policies of stable-baselines3, whose subclasses in sb3-contrib share them."""

from torch import nn

from .any_package import last_layers
from .registry import Rule

RULES: dict[str, Rule] = {
    "ActorCriticPolicy": last_layers("action_net", "value_net"),
    "QNetwork": last_layers("q_net"),
    "Actor": last_layers("mu", "log_std"),
    "ContinuousCritic": lambda m: last_layers(*(f"qf{at}" for at in range(m.n_critics)))(m),
    # With state-dependent exploration, the standard deviations are a table.
    "BasePolicy": lambda m: {"log_std": "bias"} if isinstance(m.log_std, nn.Parameter) else {},
    "MlpExtractor BaseFeaturesExtractor": {"": "hidden"},
    "NatureCNN": {"cnn.0": "input"},
}
