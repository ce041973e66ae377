"""The loss of each row of predictions. Fits and metrics share these."""

from torch import Tensor
from torch.nn.functional import softplus

_LINEAR_FROM = 40  # softplus is the identity beyond this, to float64's precision


def nll_of_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """`[N]`, for `[N]` binary or `[N, C]` logits. It stays finite where a probability would round to 0."""
    if logits.ndim == 1:
        return nll_of_margins(logits.where(targets, -logits))
    return -logits.log_softmax(1).gather(1, targets[:, None])[:, 0]


def nll_of_margins(margins: Tensor) -> Tensor:
    """The same, for binary logits that are signed toward their targets."""
    return softplus(-margins, threshold=_LINEAR_FROM)


def probabilities_of(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.ndim == 1 else logits.softmax(1)


def squared_errors(probabilities: Tensor, targets: Tensor) -> Tensor:
    """`[N]` Brier scores, summed over the classes of `[N, C]` probabilities."""
    if probabilities.ndim == 1:
        return (probabilities - targets.to(probabilities.dtype)).square()
    of_target = probabilities.gather(1, targets[:, None])[:, 0]
    return probabilities.square().sum(1) - 2 * of_target + 1
