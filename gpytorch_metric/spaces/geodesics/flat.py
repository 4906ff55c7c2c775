"""Straight lines, in Euclidean space and round circles."""

from dataclasses import dataclass

from torch import Tensor

from .base import Geodesics, weighted_sum


class Straight(Geodesics):
    """The lines of the coordinates."""

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return x + velocity

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        return weighted_sum(x, weights)


@dataclass(frozen=True)
class Periodic(Straight):
    """Coordinates that repeat. Half a period counts as forwards, whatever the winding."""

    periods: tuple[float, ...]

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        gap, periods = y - x, x.new_tensor(self.periods)
        return gap - periods * (gap.detach() / periods - 0.5).ceil()

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        """The global minimum: each circle is cut at the gap that leaves the least variance."""
        periods = x.new_tensor(self.periods)
        angles, order = x.detach().remainder(periods).sort(-2)
        shares = weights.detach().expand_as(x).gather(-2, order)
        means = weighted_sum(angles, shares) + periods * shares.cumsum(-2)
        squares = (shares * periods * (2 * angles + periods)).cumsum(-2)
        centre = means.gather(-2, (squares - means.square()).argmin(-2, keepdim=True))
        mean = centre + weighted_sum(self.log(centre, x), weights)
        return mean - periods * (mean.detach() / periods).floor()
