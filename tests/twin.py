"""The slow twin: one prompt at a time, with every distribution whole.

It shares no code with the fast path. A layer's logits are the model's own, with that layer's
vectors put in place of the last block's output.
"""

import numpy as np
import torch


def blocks_of(model):
    decoder = getattr(model.base_model, "language_model", model)
    return next(m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList))


def _first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@torch.no_grad()
def layer_logits(model, ids):
    """(layer, position, vocabulary) logits and (layer, position, width) vectors."""
    blocks, ids, streams = blocks_of(model), torch.tensor([ids], device=model.device), []
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: streams.append(args[0].clone()))]
    for block in blocks:
        hooks.append(block.register_forward_hook(lambda _, a, o: streams.append(_first(o).clone())))
    model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    logits = []
    for stream in streams:
        with blocks[-1].register_forward_hook(
            lambda _, a, out, s=stream: s if isinstance(out, torch.Tensor) else (s, *out[1:])
        ):
            logits.append(model(ids, use_cache=False).logits[0])
    return torch.stack(logits).double().cpu(), torch.cat(streams).double().cpu()


def measures(logits, vectors, emitted=None, expected=None):
    """The `layers` columns at one position, from (layer, vocabulary) and (layer, width)."""
    log_p = logits.log_softmax(-1)
    emitted = int(log_p[-1].argmax()) if emitted is None else emitted
    cosines = torch.cosine_similarity(vectors[1:], vectors[:-1], dim=-1)
    nothing = torch.tensor([torch.nan])
    found = {
        "cross_entropy": -log_p[:, emitted],
        "entropy": -(log_p.exp() * log_p).sum(-1),
        "kl_to_final": (log_p[-1].exp() * (log_p[-1] - log_p)).sum(-1),
        "rank": (log_p > log_p[:, emitted, None]).sum(-1) + 1,
        "top_token_id": log_p.argmax(-1),
        "top_probability": log_p.amax(-1).exp(),
        "step_size": torch.cat([nothing, vectors.diff(dim=0).norm(dim=-1)]),
        "step_angle": torch.cat([nothing, cosines.acos()]),
    }
    if expected is not None:
        found["expected_cross_entropy"] = -log_p[:, expected]
        found["expected_rank"] = (log_p > log_p[:, expected, None]).sum(-1) + 1
    return {name: values.numpy() for name, values in found.items()}


def twin_trace(model, sequences):
    return [measures(*(t[:, -1] for t in layer_logits(model, ids))) for ids in sequences]


def assert_layers_match(layers, twins, tolerance=1e-3):
    """`layers` is sorted, and `twins` has the measures of each of its positions."""
    for name in twins[0]:
        expected = np.concatenate([twin[name] for twin in twins])
        found = layers[name].to_numpy()
        if name.endswith("rank"):  # rounding may swap two tokens that are all but tied
            assert np.abs(found - expected).max() <= 1 and np.mean(found == expected) > 0.95
        else:
            np.testing.assert_allclose(found, expected, atol=tolerance, rtol=1e-4, err_msg=name)


@torch.no_grad()
def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[-count:]
