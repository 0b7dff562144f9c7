"""The softmax of some tokens' logits, for the reference kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FARTHEST = 1e30  # as in csrc/common/softmax.cuh


class Softmax:
    """Of logits [T, V]. One word at a time is kept apart from the sum over the others, so that a
    probability near 1 loses no digits."""

    def __init__(self, logits: Tensor, labels: Tensor, ignore_index: int) -> None:
        self.logits, self.labelled = logits, labels != ignore_index
        # This is also what refuses a label outside the vocabulary.
        self.label_logit = -F.nll_loss(logits, labels, ignore_index=ignore_index, reduction="none")
        self.columns = (labels * self.labelled)[:, None]
        self.top = logits.detach().amax(1)
        self.exponentials = (logits - self.top[:, None]).exp()
        self.others = self._sum_without(self.columns)
        self.total = self.others + self.exponentials.gather(1, self.columns)[:, 0]

    def _sum_without(self, columns: Tensor) -> Tensor:
        return self.exponentials.scatter(1, columns, 0).sum(1)

    def _loss(self, logit: Tensor, others: Tensor) -> Tensor:
        return self.top - logit + (others + (logit - self.top).expm1()).log1p()

    def _counted(self, values: Tensor) -> Tensor:
        return torch.where(self.labelled, values, 0)

    def _distances(self) -> Tensor:
        """From the top. They are finite, so that a probability of 0 cancels them."""
        return (self.top[:, None] - self.logits).clamp(max=_FARTHEST)

    def _depth(self, distances: Tensor) -> Tensor:
        return (self.exponentials * distances).sum(1) / self.total

    def statistics(self) -> list[Tensor]:
        """The first seven results of log_probs_forward."""
        top_token = self.logits.argmax(1, keepdim=True)
        top_logit = self.logits.gather(1, top_token)[:, 0]
        top_loss = self._loss(top_logit, self._sum_without(top_token))
        log_total = top_loss + (top_logit - self.top)  # the second term is 0, but has a gradient
        depth = self._depth(self._distances())
        fields = [
            -self._loss(self.label_logit, self.others),
            self.top + log_total,
            depth + log_total,
        ]
        fields += [self.logits.detach().mean(1), self.top, depth.detach(), top_token[:, 0]]
        return [self._counted(field) for field in fields]

    def loss_gradient(self, smoothing: float) -> Tensor:
        gradient = self.exponentials / self.total[:, None]
        gradient.scatter_(1, self.columns, (smoothing - self.others / self.total)[:, None])
        return gradient.sub_(smoothing / gradient.shape[1])

    def other_gradients(self, dlogsumexp: Tensor, dentropy: Tensor) -> Tensor:
        tilt = self._distances()
        tilt = (tilt - self._depth(tilt)[:, None]).mul_(dentropy[:, None]).add_(dlogsumexp[:, None])
        return tilt.mul_(self.exponentials).mul_(self._counted(1 / self.total)[:, None])
