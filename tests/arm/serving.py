"""Runs under qemu: loads a model's file and generates with the engine."""

from contextlib import closing

from warmslot.engine.messages import Lease
from warmslot.loading.builder import load_engine, plan_limits
from warmslot.loading.model import open_model
from warmslot.settings import Settings


def generate(path, rounds, **options):
    """Runs each round's requests together, on one engine. Returns the outputs of each request by its id."""
    settings = Settings.of(model=str(path), device="cpu", context_tokens=512, **options)
    weights, outputs = open_model(settings).weights, {}
    with closing(load_engine(weights, plan_limits(weights, settings), settings)) as engine:
        for counter, requests in enumerate(rounds):
            leases = [Lease(slot, 0, counter) for slot in range(len(requests))]
            for lease, request in zip(leases, requests, strict=True):
                engine.begin(lease, request)
            for step in iter(engine.step, []):
                for output in step:
                    outputs.setdefault(output.request_id, []).append(output)
            for lease in leases:
                engine.end(lease, 0)
    return outputs
