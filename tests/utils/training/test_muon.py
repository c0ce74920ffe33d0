import torch

from podium.utils.training.muon import Muon, orthogonalise


def test_singular_values_come_close_to_one_and_directions_stay():
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(40, 8, generator=generator), full_matrices=False)
    matrix = left * torch.logspace(0, -1.5, 8) @ right
    tall, _, wide = orthogonalise([matrix, torch.ones(3, 5), 100 * matrix.T])
    torch.testing.assert_close(tall, wide.T, atol=0.01, rtol=0)
    result = left.T @ tall @ right.T / 40**0.5
    assert ((result.diag() - 1).abs() < 0.35).all()
    torch.testing.assert_close(result, result.diag().diag(), atol=1e-3, rtol=0)


def test_biases_move_as_under_adamw():
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.2}], momentum=0.9),
        torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.2),
    )
    for gradient in torch.randn(4, 5):
        ours.grad = theirs.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
