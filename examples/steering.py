"""Learn how a boat drifts in a current, export that model, and steer a circle by its Jacobians."""

import tempfile
from pathlib import Path

import torch

import gpytorch_metric as gm

LOGGED, HORIZON, STEPS, INTERVAL, EFFORT = 200, 8, 40, 0.2, 0.01

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def current(places):
    east, north = places.unbind(-1)
    return 0.6 * torch.stack((east.sin() * north.cos() + 0.5, -east.cos() * north.sin()), -1)


# A log of drifts is the data. The current has no sources, and the kernel knows that.
places = 5 * torch.rand(LOGGED, 2) - 2.5
drifts = current(places) + 0.05 * torch.randn(LOGGED, 2)
model = gm.MetricGP(places, drifts, gm.VectorFieldKernel(gm.Euclidean(2), kind="divergence-free"))
gm.fit(model, progress=False)

# The boat's computer needs this file and torch alone.
with tempfile.TemporaryDirectory() as folder:
    batch = ({0: torch.export.Dim("places")},)
    program = torch.export.export(model.freeze(), (places[:HORIZON].clone(),), dynamic_shapes=batch)
    torch.export.save(program, Path(folder) / "current.pt2")
    learned = torch.export.load(Path(folder) / "current.pt2").module()


def linearised(drift, path):
    """The drift at each place of a path, and its Jacobians. Each depends on its own place alone."""
    path = path.clone().requires_grad_()
    values = drift(path)
    rows = [torch.autograd.grad(part.sum(), path, retain_graph=True)[0] for part in values.unbind(-1)]
    return values.detach(), torch.stack(rows, -2)


def best_velocity(drift, place, wanted):
    """The first step of the least-squares plan, for dynamics that are linearised along the wanted path."""
    values, jacobians = linearised(drift, wanted[:-1])
    # The place after each step is `free + gains @ velocities`.
    free, gains, misses, rows = place, torch.zeros(2, 2 * HORIZON), [], []
    for step, (value, jacobian) in enumerate(zip(values, jacobians, strict=True)):
        free = free + INTERVAL * (value + jacobian @ (free - wanted[step]))
        gains = gains + INTERVAL * jacobian @ gains
        gains[:, 2 * step : 2 * step + 2] += INTERVAL * torch.eye(2)
        misses.append(wanted[step + 1] - free)
        rows.append(gains)
    gains = torch.cat(rows)
    normal = gains.T @ gains + EFFORT * torch.eye(2 * HORIZON)
    return torch.linalg.solve(normal, gains.T @ torch.cat(misses))[:2]


angles = 0.1 * torch.arange(STEPS + HORIZON + 1)
course = 1.5 * torch.stack((angles.cos(), angles.sin()), -1)
for label, drift in (
    ("Ignoring the current", lambda path: 0 * path),
    ("Learned", lambda path: learned(path)[0]),
):
    track = [course[0]]
    for step in range(STEPS):
        velocity = best_velocity(drift, track[-1], course[step : step + HORIZON + 1])
        track.append(track[-1] + INTERVAL * (velocity + current(track[-1])))
    errors = torch.stack(track) - course[: STEPS + 1]
    print(f"{label}: RMSE {errors.square().sum(-1).mean().sqrt():.3f} off the course")
