"""Map a function on the sphere with few measurements: greedy variance reduction against random sites."""

import matplotlib.pyplot as plt
import torch

import gpytorch_metric as gm

BATCH, ROUNDS, REPEATS = 10, 15, 8
PICTURE = "active_sampling.png"
sphere = gm.Sphere(2)


def noise(x):
    """The instrument is less precise in the north."""
    return 0.001 + 0.05 * torch.sigmoid(8 * x[..., 2] - 4)


def empty_model():
    kernel = gm.ChordalKernel(sphere, gm.Matern(2.5)).double()
    kernel.lengthscale = 0.6
    return gm.MetricGP(None, None, kernel, mean=0.0, noise=noise).eval()


def by_design(model, sites):
    return gm.design.by_variance_reduction(model, sites, BATCH, targets=sites[:500]).points


def at_random(model, sites):
    return sites[torch.randint(len(sites), (BATCH,))]


def survey(choose, truth, sites):
    """The map's RMSE after each round of measurements."""
    model, errors = empty_model(), []
    everywhere, expected = model.watch(sites), truth(sites)[0]
    for _ in range(ROUNDS):
        x = choose(model, sites)
        model.observe(x, truth(x)[0] + noise(x).sqrt() * torch.randn(BATCH))
        errors.append((everywhere.mean - expected).square().mean().sqrt())
    return torch.stack(errors)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    sites = sphere.random(2000, dtype=torch.float64)
    truths = [empty_model().sample_paths(1, features=1024) for _ in range(REPEATS)]
    counts = BATCH * torch.arange(1, ROUNDS + 1)
    figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")
    for label, choose in (("variance reduction", by_design), ("random sites", at_random)):
        errors = torch.stack([survey(choose, truth, sites) for truth in truths])
        print(f"{label}: RMSE {errors[:, -1].mean():.3f} after {counts[-1]} measurements")
        axis.plot(counts, errors.mean(0), label=label)
        axis.fill_between(counts, errors.amin(0), errors.amax(0), alpha=0.2)
    axis.set(
        xlabel="Measurements", ylabel="RMSE of the map", title=f"Mean and range over {REPEATS} functions"
    )
    axis.set_ylim(bottom=0)
    axis.legend()
    figure.savefig(PICTURE, dpi=120)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
