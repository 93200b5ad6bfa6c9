"""`example_inputs`: one forward pass settles the heads, and leaves no mark."""

import copy
import gc
import random
import weakref
from contextlib import nullcontext

import numpy as np
import peft
import pytest
import torch
from handwritten import mlp, model_of, off_muon
from tiny_models import tiny, tokens
from torch import nn

from muon_adamw import MuonAdamW, RoutingError, route

HEAD = "output head"


def square(*names):
    return {name: nn.Linear(8, 8) for name in names}


def misleading():
    """Its widths say nothing, and its order says that `b` is the head."""
    return model_of(lambda m, x: m.out(m.b(m.a(x).relu())), **square("a", "out", "b"))


def batch():
    return torch.ones(3, 8)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("example", [batch, lambda: (batch(),), lambda: {"x": batch()}])
def test_a_pass_finds_what_widths_cannot(mode, example):
    model = misleading()
    assert list(off_muon(route(model))) == ["b"]
    with mode():
        assert off_muon(route(model, example_inputs=example())) == {"out": HEAD}


def test_the_meta_device_will_do():
    with torch.device("meta"):
        assert off_muon(route(misleading(), example_inputs=batch())) == {"out": HEAD}


def residual(m, x):
    x = m.a(x)
    return x + m.c(m.b(x))


def mixture(m, x):
    weights, chosen = m.gate(x).topk(2)
    experts = torch.stack([m.a(x), m.b(x)] * 2, 1)
    return m.c((experts.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1))


def stashing(m, x):
    m.value = m.b(h := m.a(x))
    return m.c(h)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: (m.a(h := m.c(x)), m.b(h)), {"a": HEAD, "b": HEAD}),
        (lambda m, x: m.a(h := m.c(x)) + m.b(h).detach(), {"a": HEAD, "b": HEAD}),
        (lambda m, x: m.a(m.b(m.c(x))).argmax(-1), {"a": HEAD}),
        (lambda m, x: nn.functional.linear(m.b(m.c(x)), m.a.weight), {"a": HEAD}),
        (lambda m, x: torch.distributions.Categorical(logits=m.a(m.b(m.c(x)))), {"a": HEAD}),
        (lambda m, x: x - m.a(m.b(m.c(x))), {"a": HEAD}),
        (residual, {}),
        (lambda m, x: {"hidden_states": (h := m.b(m.c(x)),), "logits": m.a(h)}, {"a": HEAD}),
        (lambda m, x: (h := m.b(m.c(x)).relu(), m.a(h)), {"a": HEAD}),
        (lambda m, x: (z := m.b(m.c(x)), m.a(z)), {"a": HEAD, "b": "output head (a guess)"}),
        (stashing, {"b": "output head (a guess)", "c": HEAD}),
        (mixture, {"gate": "expert router", "c": HEAD}),
    ],
)
def test_heads_are_what_reaches_an_output(forward, expected):
    model = model_of(forward, **square("a", "b", "c"), last=nn.Linear(8, 2).requires_grad_(False))
    if forward is mixture:
        model.gate = nn.Linear(8, 4)
    assert off_muon(route(model, example_inputs=batch())) == expected


def test_a_frozen_matrix_counts_as_passed_and_a_layer_that_did_not_run_is_guessed():
    model = misleading()
    model.out.requires_grad_(False)
    model.unused = nn.Linear(8, 3)
    assert off_muon(route(model, example_inputs=batch())) == {"unused": "output head (a guess)"}


def test_a_bare_matrix_can_be_the_head():
    model = model_of(lambda m, x: m.a(x) @ m.w, w=torch.ones(8, 8), **square("a"))
    routing = route(model, example_inputs=batch())
    assert (off_muon(routing), routing.advice) == ({"w": HEAD}, None)


def test_wrappers_and_parametrizations_are_seen_through():
    model = misleading()
    nn.utils.parametrizations.spectral_norm(model.out)
    nn.utils.parametrizations.weight_norm(model.b)
    routing = route(torch.compile(nn.DataParallel(model)), example_inputs=batch())
    assert off_muon(routing) == {"out.parametrizations.weight.original": HEAD}


def test_adapters_follow_what_their_layers_turn_out_to_be():
    model = peft.get_peft_model(misleading(), peft.LoraConfig(r=2, target_modules=["out", "b"]))
    heads = off_muon(route(model, example_inputs=batch()))
    assert [name.split(".")[2:4] for name in heads] == [["out", "lora_A"], ["out", "lora_B"]]


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_caches_states_and_residual_branches_make_no_heads(model_type, auto_class, return_dict):
    model = tiny(model_type, auto_class, attn_implementation="eager")
    flags = dict.fromkeys(("use_cache", "output_hidden_states", "output_attentions"), True)
    example = {"input_ids": tokens(), "return_dict": return_dict, **flags}
    assert str(route(model, example_inputs=example)) == str(route(model))


def test_each_of_several_models_has_its_own_example():
    models = {"first": misleading(), "second": misleading(), "scale": nn.Parameter(torch.ones(()))}
    expected = {"first.b": "output head (a guess)", "second.out": HEAD}
    for examples in ([None, batch()], {"second": batch()}):
        assert off_muon(route(models, example_inputs=examples)) == expected
    with pytest.raises(TypeError, match="one entry for each of the 2 modules"):
        route(models, example_inputs=batch())


class Restless(nn.Module):
    """It changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 8, max_norm=0.1), nn.BatchNorm1d(8)
        self.drop, self.out = nn.Dropout(), nn.Linear(8, 2)
        self.register_buffer("table", torch.zeros(2))
        self.generator, self.length = torch.Generator(), 2

    def forward(self, indices, fail):
        x = self.drop(self.norm(self.embed(indices.add_(1))))
        self.table, self.length, self.cached = torch.ones(9), 9, x
        random.random(), np.random.rand(), torch.rand(1, generator=self.generator)
        self.eval().zero_grad(set_to_none=False)
        self.out.requires_grad_(False)
        if fail:
            raise KeyError("nothing")
        return self.out(x)


@pytest.mark.parametrize("fail", [False, True])
def test_the_pass_leaves_everything_as_it_was(fail):
    def observed():
        return {
            "values": copy.deepcopy(model.state_dict()),
            "identities": [id(each) for each in (*model.parameters(), *model.buffers())],
            "gradients": [p.grad.clone() for p in model.parameters()],
            "flags": [p.requires_grad for p in model.parameters()],
            "modes": [module.training for module in model.modules()],
            "attributes": [model.length, hasattr(model, "cached"), indices.clone()],
            "torch": [torch.get_rng_state(), model.generator.get_state()],
            "others": [random.getstate()[1], np.random.get_state()[1:3]],
            "settings": [torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()],
        }

    model, indices = Restless(), torch.arange(3)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    before = observed()
    message = "Restless failed on example_inputs with KeyError: 'nothing'\nPass what its forward"
    with pytest.raises(RoutingError, match=message) if fail else nullcontext():
        route(model, example_inputs=(indices, fail))
    torch.testing.assert_close(observed(), before, rtol=0, atol=0)


def test_a_pass_between_forward_and_backward_spoils_neither():
    model = mlp(8, 8, end=[nn.BatchNorm1d(8), nn.Linear(8, 2)])
    loss = model(torch.randn(3, 8)).square().sum()
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    route(model, example_inputs=batch())
    assert torch.equal(torch.autograd.grad(loss, model[0].weight)[0], expected[0])


def test_a_pass_that_returns_no_prediction_is_an_error():
    with pytest.raises(RoutingError, match="returned no tensor that depends on its weights"):
        route(model_of(lambda m, x: m.a(x).sum().item(), **square("a")), example_inputs=batch())


def test_reroute_remembers_the_findings_but_not_the_example():
    model, example, calls = misleading(), batch(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    optimizer = MuonAdamW.from_model(model, example_inputs=example)
    alive = weakref.ref(example)
    del example
    gc.collect()
    assert alive() is None
    model.a.requires_grad_(False)
    assert (off_muon(optimizer.reroute(model)), len(calls)) == ({"out": HEAD}, 1)

    model.out = nn.Identity()
    assert off_muon(optimizer.reroute(model)) == {"b": "output head (a guess)"}
    assert off_muon(optimizer.reroute(model, example_inputs=batch())) == {"b": HEAD}


def test_a_prediction_and_its_refinement_are_both_heads():
    class Refined(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.frames = nn.Linear(20, 256), nn.Linear(256, 80)
            self.post = nn.Sequential(nn.Linear(80, 128), nn.Tanh(), nn.Linear(128, 80))

        def forward(self, x):
            frames = self.frames(self.body(x).relu())
            return frames + self.post(frames)

    routing = route(Refined(), example_inputs=torch.ones(2, 20))
    on_muon = {name for name in routing if routing[name].algorithm == "muon"}
    assert on_muon == {"body.weight", "post.0.weight"}
