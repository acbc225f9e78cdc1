"""Cut SmolLM2-135M down to under 55 MB, for GPU tests on a machine that cannot download it.

    python scripts/cut_model.py FOLDER
    FLEETWING_TEST_MODEL=FOLDER make test-gpu

It keeps the first and last layers, and the commonest tokens with the merges that spell them.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 1, 2, 28, 29)
VOCAB = 6144


def main(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.model.layers = torch.nn.ModuleList(model.model.layers[i] for i in LAYERS)
    model.config.num_hidden_layers = len(LAYERS)
    model.resize_token_embeddings(VOCAB)
    model.save_pretrained(folder)

    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: i for token, i in bpe["vocab"].items() if i < VOCAB}
    bpe["merges"] = [
        pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()
    ]
    path.write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
