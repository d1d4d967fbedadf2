"""TransformerLens's direct logit attribution, for `python -m benchmarks.lenses parts`.

python transformer_lens_parts.py MODEL TOKEN_IDS WORD_ID OUT.npy

It saves (position, part): the embedding, and then each block's attention and MLP. Folding the
weights centres the unembedding, so these are parts of the logit less the vocabulary's mean.
"""

import json
import sys

import numpy as np
import torch
from transformer_lens import TransformerBridge


@torch.no_grad()
def main(model_id: str, token_ids: str, word_id: str, out: str) -> None:
    model = TransformerBridge.boot_transformers(model_id, device="cpu", dtype=torch.float32)
    model.enable_compatibility_mode(disable_warnings=True)
    _, cache = model.run_with_cache(torch.tensor([json.loads(token_ids)]))
    vectors, labels = cache.decompose_resid(return_labels=True)  # (part, 1, position, width)
    parts = cache.logit_attrs(vectors, tokens=torch.tensor(int(word_id)))[:, 0]
    n_embeddings = sum("embed" in label for label in labels)  # of the token, and of its position
    parts = torch.cat([parts[:n_embeddings].sum(0, keepdim=True), parts[n_embeddings:]])
    np.save(out, parts.T.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
