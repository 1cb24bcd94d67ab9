"""Run by test_sharding.py as one of four processes. Its arguments are its rank, and a file to meet through."""

import sys

import torch

from tests.portable.portable_kinds import ops as kinds
from tests.portable.portable_transforms import ext, ops

ext.load()  # before DTensor is imported

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402

torch.set_num_threads(1)
torch.manual_seed(0)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=4)
mesh = torch.distributed.init_device_mesh("cpu", (2, 2))
X, W, B = torch.randn(4, 5, 2), torch.randn(2), torch.randn(5, 1)  # 5 is split unevenly
R, BOTH = Replicate(), (Shard(0), Shard(1))


def put(tensor, *placements):
    return distribute_tensor(tensor.clone(), mesh, placements or (R, R))


def norm(x, w):
    return x * w / ((x * x).sum(-1)[..., None] + 0.5) ** 0.5


def check(ours, reference, arguments, placements, gathers=False):
    plain = [x.full_tensor().requires_grad_() for x in arguments]
    with CommDebugMode() as mode:
        found = ours(*(x.requires_grad_() for x in arguments))
    assert (found.placements, bool(mode.get_total_counts())) == (placements, gathers), (
        found.placements,
        mode,
    )
    torch.testing.assert_close(found.full_tensor(), reference(*plain))
    gradients = torch.autograd.grad(found.sin().sum(), arguments)
    torch.testing.assert_close(
        [g.full_tensor() for g in gradients], torch.autograd.grad(reference(*plain).sin().sum(), plain)
    )
    return gradients


assert check(ops.norm, norm, (put(X, *BOTH), put(W)), BOTH)[0].placements == BOTH
check(ops.norm, norm, (put(X, Shard(1), Shard(1)), put(W)), (Shard(1), Shard(1)))
check(ops.mul, torch.mul, (put(X, *BOTH), put(B, R, Shard(0))), BOTH)
check(ops.mul, torch.mul, (put(X), put(B, R, Shard(0))), (R, Shard(1)))
check(torch.ops.transforms.exp, torch.exp, (put(X, *BOTH),), BOTH)
check(ops.exp, torch.exp, (DTensor.from_local(X, mesh, (Partial(), R)),), (R, R), gathers=True)
last = (put(X.permute(2, 1, 0).contiguous(), Shard(2), R), put(W))
torch.testing.assert_close(ops.weigh(*last).full_tensor(), (X @ W).T)
assert ops.weigh(*last).placements == (Shard(1), R)
compiled, x = (
    torch.compile(ops.norm, backend="aot_eager", fullgraph=True),
    put(X[:, :4], *BOTH).requires_grad_(),
)
assert torch.autograd.grad(compiled(x, put(W)).sum(), x)[0].placements == BOTH
torch.testing.assert_close(compiled(x, put(W)).full_tensor(), norm(X[:, :4], W))
ys = [put(X, *BOTH), put(B, Shard(0), R)]
with CommDebugMode() as mode:
    ops.add_all([put(X, *BOTH), put(B)], ys)
torch.testing.assert_close([y.full_tensor() for y in ys], [2 * X, 2 * B])
check(ops.mul_whole, torch.mul, (put(X), put(X)), (R, R))
print("nothing has been gathered", file=sys.stderr)

for _ in range(2):
    check(ops.mul_whole, torch.mul, (put(X, *BOTH), put(X)), (R, R), gathers=True)
check(ops.norm, norm, (put(X, Shard(2), R), put(W)), (R, R), gathers=True)
torch.testing.assert_close(ops.total(put(X, *BOTH)).full_tensor(), X.sum())
ops.add_all_whole([put(X)], ys[:1])
torch.testing.assert_close(ys[0].full_tensor(), 3 * X)
torch.testing.assert_close(kinds.select(put(X[0]))[0].full_tensor(), kinds.select(X[0])[0])
try:
    ops.mul(put(X), X)
except RuntimeError as error:
    print(error)
torch.distributed.destroy_process_group()
