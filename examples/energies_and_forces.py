"""Learn a molecule's energy over two torsion angles from a few energies, with and without their forces.

The molecule is a chain of five beads with a model force field, which stands in for a costly calculation.
"""

import math

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

CALCULATIONS = 40
BOND, BEND = 1.54, math.radians(114)
PICTURE = "energies_and_forces.png"


def end_bead(torsion, side):
    """The place of an end of the chain, in angstroms. Its middle bead is the origin."""
    axis = torsion.new_tensor([side * math.sin(BEND / 2), math.cos(BEND / 2), 0])
    inward = torsion.new_tensor([-side * math.cos(BEND / 2), math.sin(BEND / 2), 0])
    across = torch.linalg.cross(axis, inward)
    turned = torsion.cos().unsqueeze(-1) * inward + torsion.sin().unsqueeze(-1) * across
    return BOND * ((1 - math.cos(BEND)) * axis + math.sin(BEND) * turned)


def energy(angles):
    """In kJ/mol: a barrier to each torsion, and a repulsion between the two ends."""
    barriers = 2.95 * (1 + angles.cos()) - 0.57 * (1 - (2 * angles).cos()) + 6.58 * (1 + (3 * angles).cos())
    gap = (end_bead(angles[..., 0], 1) - end_bead(angles[..., 1], -1)).norm(dim=-1)
    return barriers.sum(-1) + 400 * torch.exp(-1.5 * gap)


def main():
    torsions, generator = gm.Torus(2), torch.Generator().manual_seed(0)
    x, test = torsions.random(CALCULATIONS + 2000, generator=generator, dtype=torch.float64).split(
        [CALCULATIONS, 2000]
    )
    energies, forces = energy(x), -torch.func.grad(lambda angles: energy(angles).sum())(x)

    def fitted(with_forces):
        model = gm.MetricGP(x, energies, ScaleKernel(gm.ChordalKernel(torsions, gm.Matern(4.5))))
        if with_forces:
            model.observe(gm.Gradient(x), -forces)
        gm.fit(model)
        return model

    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    colours = {"vmin": 0, "vmax": energy(test).max().item(), "label": "kJ/mol"}
    gm.plot.torus(energy, ax=axes[0], title="True energy", **colours)
    for ax, (label, with_forces) in zip(
        axes[1:], {"Energies": False, "Energies and forces": True}.items(), strict=True
    ):
        model = fitted(with_forces)
        with torch.no_grad():
            found, overall = model(test), model(gm.Average(test))
        errors = found.mean - energy(test)
        coverage = (errors.abs() < 1.96 * found.stddev).double().mean()
        print(f"{label}: RMSE {errors.square().mean().sqrt():.2f} kJ/mol, 95% coverage {coverage:.1%}")
        print(f"  mean energy {overall.mean.item():.2f} +- {overall.stddev.item():.2f}")
        gm.plot.torus(model, ax=ax, samples=True, title=f"{label} at {CALCULATIONS} points", **colours)
    print(f"True mean energy {energy(test).mean():.2f}")
    figure.savefig(PICTURE, dpi=110)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
