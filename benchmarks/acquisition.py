"""Design and knowledge gradient, against BoTorch."""

import sys
import warnings
from pathlib import Path

import botorch
import gpytorch
import harness as h
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogNoisyExpectedImprovement,
    qNegIntegratedPosteriorVariance,
)
from botorch.sampling import SobolQMCNormalSampler

import gpytorch_metric as gm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.memory import PeakMemory


def single_task(kind):
    def make(x, y, kernel):
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        return kind(x, y[:, None], covar_module=kernel, likelihood=likelihood, outcome_transform=None)

    return make


OURS, STOCK = single_task(gm.botorch.SingleTaskGP), single_task(botorch.models.SingleTaskGP)


def models(n, device):
    x, y = h.sphere_data(n, device)
    return h.build(OURS, x, y, h.our_kernel()).eval(), h.build(STOCK, x, y, h.stock_kernel()).eval()


@torch.no_grad()
def design(table, device, n=100, count=5000, target_count=500, picks=100, timed=20):
    ours, stock = models(n, device)
    candidates, targets = h.sphere_data(count, device, 1)[0], h.sphere_data(target_count, device, 2)[0]
    criterion = qNegIntegratedPosteriorVariance(stock, targets)

    def peer():
        return torch.cat([criterion(chunk[:, None]) for chunk in candidates[:timed].split(20)]).flatten()

    expected = peer() + stock.posterior(targets).variance.mean()
    error = h.largest_error([gm.design.variance_reduction(ours, candidates[:timed], targets)], [expected])
    # Its later picks only get slower, as the model grows.
    peer_ms = h.median_ms(peer, device) * count / timed * picks
    our_ms = h.median_ms(lambda: gm.design.by_variance_reduction(ours, candidates, picks, targets), device)
    job = f"{picks} of {count:,} candidates, {target_count} targets (peer: {timed} scores, scaled)"
    table.row(job, our_ms, peer_ms, f"{peer_ms / our_ms:,.0f}x", "", "", error)


def compare(table, job, acquisition, n, x, device):
    def run(model):
        function = acquisition(model)

        def step():
            value = function(x)
            return value.detach(), torch.autograd.grad(value.sum(), x)[0]

        milliseconds = h.median_ms(step, device)
        with PeakMemory() as memory:
            value, _ = step()
        return milliseconds, memory.peak / 1e6, value

    (our_ms, our_mb, found), (peer_ms, peer_mb, expected) = map(run, models(n, device))
    table.row(
        job,
        our_ms,
        peer_ms,
        f"{peer_ms / our_ms:.1f}x",
        our_mb,
        peer_mb,
        h.largest_error([found], [expected]),
    )


def acquisitions(table, device):
    def knowledge_gradient(model):
        return qKnowledgeGradient(model, 64, SobolQMCNormalSampler(torch.Size([64]), seed=0))

    def improvement(model):
        sampler = SobolQMCNormalSampler(torch.Size([128]), seed=0)
        return qLogNoisyExpectedImprovement(model, model.train_inputs[0][:20], sampler, prune_baseline=False)

    x = h.sphere_data(65, device, 1)[0][None].requires_grad_()
    compare(table, "qKG, n = 1,000, 64 fantasies", knowledge_gradient, 1000, x, device)
    for n in (30, 1000):
        x = h.sphere_data(16, device, 1)[0].view(8, 2, 3).requires_grad_()
        compare(table, f"qLogNEI, n = {n:,}, 8 pairs at once", improvement, n, x, device)


def searches(table, device, n=20):
    """Stock searches the box round the sphere, from as many raw samples and restarts."""
    ours, stock = (LogExpectedImprovement(model, 0.5) for model in models(n, device))
    box = torch.tensor([[-1.0] * 3, [1.0] * 3], dtype=torch.float64, device=device)
    our_ms = h.median_ms(lambda: gm.botorch.optimize_acqf(ours, h.SPHERE), device)
    peer_ms = h.median_ms(lambda: botorch.optim.optimize_acqf(stock, box, 1, 8, 512), device)
    with torch.no_grad():
        scanned = ours(h.sphere_data(20_000, device, 1)[0][:, None]).max()
    shortfall = (scanned - gm.botorch.optimize_acqf(ours, h.SPHERE)[1]).relu().item()
    job = f"maximise LogEI, n = {n} (difference: short of the best of 20,000 points)"
    table.row(job, our_ms, peer_ms, f"{peer_ms / our_ms:.1f}x", "", "", shortfall)


def main():
    parts = {"design": design, "acquisitions": acquisitions, "searches": searches}
    options = h.arguments(__doc__, parts=list(parts))
    warnings.simplefilter("ignore", botorch.exceptions.BotorchWarning)
    table = h.Table("job", "ours, ms", "BoTorch, ms", "ratio", "our MB", "its MB", "difference")
    for name in options.parts:
        parts[name](table, options.device)


if __name__ == "__main__":
    main()
