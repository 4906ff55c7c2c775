"""The consistency theorems of Koepernik and Pfaff as tools: do they apply, and how wrong can the map be?"""

from .assumptions import Assumption, AssumptionReport, check_assumptions
from .bounds import (
    CHAINING_CONSTANT,
    Band,
    FixedFunctionBand,
    UniformBounds,
    credible_band,
    pointwise_bound,
    uniform_bounds,
)
from .covering import Bracket, Covering, Fill, cover, dudley_metric, fill_distance
from .rkhs import NormGrowth, posterior_mean_norm, rkhs_norm
from .study import Study, convergence_study, wrong_noise_study
from .uncertain_points import input_noise, with_uncertain_points
from .variograms import Variogram, variogram

__all__ = [
    "CHAINING_CONSTANT",
    "Assumption",
    "AssumptionReport",
    "Band",
    "Bracket",
    "Covering",
    "Fill",
    "FixedFunctionBand",
    "NormGrowth",
    "Study",
    "UniformBounds",
    "Variogram",
    "check_assumptions",
    "convergence_study",
    "cover",
    "credible_band",
    "dudley_metric",
    "fill_distance",
    "input_noise",
    "pointwise_bound",
    "posterior_mean_norm",
    "rkhs_norm",
    "uniform_bounds",
    "variogram",
    "with_uncertain_points",
    "wrong_noise_study",
]
