import torch

from data.buffers import empty

CPU = torch.device("cpu")


def test_memory_is_reused_only_after_the_last_view_is_gone():
    view = empty((4, 50), CPU).fill_(1)[0].detach()
    address = view.data_ptr()
    others = [empty((4, 50), CPU).fill_(2) for _ in range(3)]
    assert (view == 1).all()
    assert len({other.data_ptr() for other in others}) == 3
    del view
    assert empty((3, 50), CPU).data_ptr() == address


def test_memory_saved_for_a_backward_pass_is_kept():
    weight = torch.ones(5, requires_grad=True)
    loss = (empty((5,), CPU).fill_(3) * weight).sum()
    empty((5,), CPU).fill_(7)
    loss.backward()
    assert weight.grad.tolist() == [3] * 5
