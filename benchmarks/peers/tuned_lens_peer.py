"""tuned-lens saves a lens of its own for a model, and reads a text through it.

python tuned_lens_peer.py MODEL TEXT FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main(name: str, text: str, folder: str) -> None:
    # Where TransformerLens is installed, tuned-lens asks it for a class that version 4 removed.
    sys.modules["transformer_lens"] = None
    from tuned_lens import TunedLens

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    lens = TunedLens.from_model(model.float())
    torch.manual_seed(0)
    for parameter in lens.layer_translators.parameters():  # untrained, each would be the identity
        parameter.normal_(std=0.02)
    lens.save(folder)

    ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
    output = model(ids[None], output_hidden_states=True)
    logits = [lens(states, at) for at, states in enumerate(output.hidden_states[:-1])]
    log_p = torch.cat([*logits, output.logits]).log_softmax(-1)  # (layer, position, vocabulary)
    np.save(Path(folder) / "cross_entropy.npy", -log_p[:, range(len(ids) - 1), ids[1:]].T.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
