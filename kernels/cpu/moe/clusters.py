"""Computes the logits of only a row's best clusters of tokens. Each cluster is routed to like an expert."""

from warmslot.kernels.cpu.isa.simd import at, row_at
from warmslot.kernels.cpu.matmul.inputs import matmul_input
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.moe.experts import RoutedPhases
from warmslot.kernels.cpu.rows import fill_floats
from warmslot.kernels.cpu.runtime.kernel import Ints, Kernel, Rows, Work
from warmslot.kernels.cpu.runtime.plan import row_floats
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.ops import UNCHOSEN_LOGIT, ClusteredLogits


@Kernel
def _scatter(
    work: Work, results: Rows, used: int, choices: Ints, places: Ints, tokens: Ints, size: int, width: int, out: Rows
) -> None:
    """Work units are rows."""
    for row in range(work.first, work.last):
        own = row_at(out, row)
        fill_floats(own, width, UNCHOSEN_LOGIT)
        for choice in range(row * used, (row + 1) * used):
            result, members = row_at(results, places[choice]), at(tokens, choices[choice] * size)
            for i in range(size):
                own[members[i]] = result[i]


class ClusterPhases(RoutedPhases[ClusteredLogits]):
    """Adds the phases of one `ClusteredLogits` operation to a plan."""

    def add(self, weights: Panels) -> None:
        plan, op = self._plan, self._op
        size = op.out.width // op.scores.width
        results = plan.scratch("logits of clusters", self._choice_count, row_floats(size))
        self._route()
        x = matmul_input(plan, "for clusters", plan.array(op.x), weights, self._sorted_rows)
        plan.phases.append(Phase(self._counters.rows, op.used, plan.threads, [*x.kernels]))
        self._multiply([(weights, x, results)])
        scatter = _scatter.bind(
            results=results,
            used=op.used,
            choices=self._choices,
            places=self._places,
            tokens=op.tokens,
            size=size,
            width=op.out.width,
            out=plan.array(op.out),
        )
        plan.by_rows(self._counters.rows, scatter)
