"""CUDA graphs: a function's thousands of kernels are recorded once, and from then on launched in one go.

At the paper's batch of 2, a GPU would otherwise spend most of a step waiting for Python. Recording
needs no compiler, and takes about as long as a step. A graph cannot visit the host, so the recording
is cut in two around the assignment.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rtdetr.assign import assign, hungarian

from .console import say


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def agree(ours: Any, theirs: Any, tolerance: float = 0.1) -> bool:
    """Some kernels add in no fixed order, so two runs of one function differ a little. A fault changes everything."""
    both = zip(tensors(ours), tensors(theirs), strict=True)
    pairs = [[x.float().nan_to_num(0, 0, 0) for x in pair] for pair in both]
    if not pairs:
        return True
    gap, size = torch.stack([torch.stack([(a - b).norm(), b.norm()]) for a, b in pairs]).norm(dim=0).cpu()
    return bool(gap <= tolerance * size)


class Recording:
    """One call of a function, as graphs with the visits to the host between them. Its tensors never move."""

    under_way: ClassVar[Recording | None] = None

    def __init__(self, function: Callable[..., tuple], arguments: tuple, pool: Any) -> None:
        self.arguments, self.pool = tree_map_only(Tensor, torch.clone, arguments), pool
        self.parts: list[Callable[[], object]] = []
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        Recording.under_way = self
        self.begin()
        try:
            self.result = function(*self.arguments)
        finally:
            Recording.under_way = None
            self.end()

    def begin(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(self.pool, capture_error_mode="thread_local")  # the loader's thread pins memory

    def end(self) -> None:
        self.graph.capture_end()
        self.parts.append(self.graph.replay)

    def visit_host(self, cost: Tensor, mask: Tensor) -> Tensor:
        self.end()
        match = torch.zeros(len(cost), *mask.shape, dtype=torch.int64, device=cost.device)
        self.parts.append(lambda: match.copy_(hungarian(cost, mask)))
        self.begin()
        return match

    def __call__(self, *arguments: Any) -> tuple:
        torch._foreach_copy_(tensors(self.arguments), tensors(arguments))
        for part in self.parts:
            part()
        return self.result


@assign.register_kernel("cuda")
def _(cost: Tensor, mask: Tensor) -> Tensor:
    return Recording.under_way.visit_host(cost, mask) if Recording.under_way else hungarian(cost, mask)


class Captured:
    """`function`, recorded for each shape of its arguments. Its results are overwritten by the next call.

    The first call of a shape runs as usual. The second also records, replays, and compares the two.
    If they differ, or anything fails, it says so and never replays. `state` is what the function changes in place.
    """

    def __init__(self, function: Callable[..., tuple], state: list[Tensor]) -> None:
        self.function, self.state, self.failed = function, state, False
        self.recordings: dict[str, Recording | None] = {}
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> tuple:
        if self.failed:
            return self.function(*arguments)
        shapes = repr([leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(arguments)])
        if recording := self.recordings.get(shapes):
            return recording(*arguments)

        # Recording needs a stream of its own, which libraries should have met before.
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            if shapes in self.recordings:
                result, self.recordings[shapes] = self.record(arguments)
            else:
                result, self.recordings[shapes] = self.function(*arguments), None
        torch.cuda.synchronize()
        return result

    def record(self, arguments: tuple) -> tuple[tuple, Recording | None]:
        """The usual call's result, and a recording if it gives the same. The usual call is the one that counts."""

        def snapshot() -> tuple[list[Tensor], Tensor]:
            return [x.clone() for x in self.state], torch.cuda.get_rng_state()

        def restore(state: list[Tensor], random: Tensor) -> None:
            for now, then in zip(self.state, state, strict=True):
                now.copy_(then)
            torch.cuda.set_rng_state(random)

        before, result, after = snapshot(), self.function(*arguments), snapshot()
        if not all(x.cpu().isfinite().all() for x in tensors(result[0])):
            return result, None  # nothing can be checked against this call, so the next one tries again
        try:
            recording = Recording(self.function, arguments, self.pool)
            restore(*before)
            if not all(map(agree, [*recording(*arguments), self.state], [*result, after[0]], strict=True)):
                raise RuntimeError("the replayed step differs from the ordinary one")
            return result, recording
        except RuntimeError as error:  # out of memory too
            say(f"going on without CUDA graphs, more slowly: {str(error).splitlines()[0]}")
            self.failed = True
            self.recordings.clear()
            return result, None
        finally:
            restore(*after)
