import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from podium.models.backbones import linear
from podium.models.backbones.dinov2 import Block, attend
from podium.models.backbones.linear import TokenLinear


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    """Also on the CPUs where it is slower, so that every machine tests it."""
    monkeypatch.setattr(linear, "USES_ONEDNN", torch.backends.mkldnn.is_available())


def plain(layer, x):
    outputs = F.linear(x, layer.weight, layer.bias)
    return F.gelu(outputs) if layer.gelu else outputs


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("amp", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_every_path_is_a_linear_layer(gelu, tokens, training, amp, tolerance):
    layer, x = TokenLinear(64, 48, gelu).train(training), torch.randn(2, tokens, 64)
    with torch.no_grad(), torch.autocast("cpu", enabled=amp):
        outputs = layer(x)
    assert outputs.dtype == (torch.bfloat16 if amp else torch.float32)
    assert_close(outputs.float(), plain(layer, x), atol=tolerance, rtol=0)


def test_gradients_pass_through_a_frozen_layer():
    layer, x = TokenLinear(64, 48).eval().requires_grad_(False), torch.randn(2, 200, 64)
    layer(x.requires_grad_()).sum().backward()
    assert_close(x.grad[0, 0], layer.weight.sum(0))


def test_packed_weights_follow_loading_training_and_copying():
    layer, x = TokenLinear(64, 48).eval(), torch.randn(2, 5, 64)

    def check(layer):
        with torch.no_grad():
            assert_close(layer(x), plain(layer, x))

    check(layer)
    layer.load_state_dict(TokenLinear(64, 48).state_dict())
    check(layer)
    layer.train()(x).sum().backward()
    torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()
    check(layer.eval())
    layer(x).sum().backward()  # still in eval mode
    torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()
    check(layer)
    layer.weight.data.mul_(2)
    check(layer.eval())
    check(copy.deepcopy(layer))
    with torch.inference_mode():
        check(layer := TokenLinear(64, 48).eval())
        layer.load_state_dict(TokenLinear(64, 48).state_dict())
        check(layer)


def test_a_bias_trains_alone_and_tangents_pass():
    layer, x = TokenLinear(64, 48).eval().requires_grad_(False), torch.randn(2, 5, 64)
    assert_close(torch.func.jvp(layer, (x,), (x,))[1], F.linear(x, layer.weight))
    layer.bias.requires_grad_()
    layer(x).sum().backward()
    assert_close(layer.bias.grad, torch.full((48,), 10.0))


@pytest.mark.parametrize("tokens", [5, 16, 17, 29])
@pytest.mark.parametrize("merged", [False, True])
def test_padded_keys_get_no_attention(tokens, merged):
    q, k, v = torch.randn(3, 2, 2, tokens, 64).bfloat16()
    sizes = torch.randint(1, 5, (2, tokens, 1)).float() if merged else None
    expected = attend(q.float(), k.float(), v.float(), sizes)
    assert_close(attend(q, k, v, sizes).float(), expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("merged", [False, True])
def test_training_the_class_token_alone_gives_the_whole_blocks_gradients(merged):
    block, x, results = Block(128).double(), torch.randn(3, 9, 128).double(), []
    x = torch.cat([x, torch.randint(1, 5, (3, 9, 1))], 2) if merged else x
    block.is_last = True
    for block.class_only in (False, True):
        token = block(x.requires_grad_())[:, 0]
        results.append(
            [token, *torch.autograd.grad(token.square().sum(), [x, *block.parameters()])]
        )
    assert_close(*results)
