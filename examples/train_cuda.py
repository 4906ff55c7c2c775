"""Train and stream on any device, with a checkpoint to resume from.

python examples/train_cuda.py --device cuda --points 20000 --checkpoint run.pt
"""

import argparse
from pathlib import Path

import gpytorch
import torch

import gpytorch_metric as gm

sphere = gm.Sphere(2)


class SphereGP(gm.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gm.ChordalKernel(sphere, gm.Matern(2.5)))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def measurements(count, seed, device):
    generator = torch.Generator().manual_seed(seed)
    x = sphere.random(count, generator=generator)
    y = torch.sin(4 * x[:, 0]) * x[:, 1] + 0.1 * torch.randn(count, generator=generator)
    return x.to(device), y.to(device)


def save(path, model, optimizer, steps, batches):
    state = {
        "model": model.checkpoint(),
        "optimizer": optimizer.state_dict(),
        "steps": steps,
        "batches": batches,
    }
    # Renaming is atomic, so an interruption never leaves half a file.
    partial = path.with_name(path.name + ".partial")
    torch.save(state, partial)
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, default=1000, help="training points")
    parser.add_argument("--steps", type=int, default=50, help="steps of Adam")
    parser.add_argument(
        "--batches", type=int, default=20, help="batches of 50 points to stream in afterwards"
    )
    parser.add_argument(
        "--checkpoint", type=Path, default=Path("sphere_gp.pt"), help="resumed from if it exists"
    )
    options = parser.parse_args()

    model = SphereGP(*measurements(options.points, 0, options.device)).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    steps = batches = 0
    if options.checkpoint.exists():
        state = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        model.load_checkpoint(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        steps, batches = state["steps"], state["batches"]
        print(f"Resumed after {steps} steps and {batches} batches")

    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    model.train()
    while steps < options.steps:
        optimizer.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        optimizer.step()
        steps += 1
        if steps % 10 == 0 or steps == options.steps:
            print(f"Step {steps}: loss {loss.item():.4f}")
            save(options.checkpoint, model, optimizer, steps, batches)

    model.eval()
    while batches < options.batches:
        model.observe(*measurements(50, 2 + batches, options.device))
        batches += 1
        save(options.checkpoint, model, optimizer, steps, batches)

    x, y = measurements(2000, 1, options.device)
    with torch.no_grad():
        error = (model(x).mean - y).square().mean().sqrt()
    print(f"Held-out RMSE {error:.5f} from {len(model.train_targets):,} points on {options.device}")


if __name__ == "__main__":
    main()
