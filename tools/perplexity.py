"""What each choice of `accelerate(weights=...)` costs in perplexity.

    python tools/perplexity.py [--model NAME] [--text FILE] [--device cuda]

The default text is Newton's Opticks (public domain), which apache-tvm-ffi installs as test data.
"""

import argparse
import math
from importlib.resources import files
from pathlib import Path

import torch
import transformers

import tilewright
from tilewright.cli import DEFAULT_MODEL

OPTICKS = files("tvm_ffi") / "3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"
CHOICES = (None, "int8", "fp8", "int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, default=OPTICKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--windows", type=int, default=32, help="spread evenly over the text")
    parser.add_argument("--window-tokens", type=int, default=512)
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # Hard-wrapped lines would mostly test whether a model can count columns.
    paragraphs = options.text.read_text(encoding="utf-8").split("\n\n")
    text = "\n\n".join(" ".join(each.split()) for each in paragraphs if each.strip())
    tokens = torch.tensor(tokenizer(text).input_ids, device=options.device)
    stride = len(tokens) // options.windows
    if stride < options.window_tokens:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = tokens.unfold(0, options.window_tokens, stride)[: options.windows]

    def load(weights: str | None) -> torch.nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        return tilewright.accelerate(model.to(options.device), weights)

    models = {weights: load(weights) for weights in CHOICES}
    sums = {weights: torch.zeros(3, dtype=torch.float64) for weights in CHOICES}
    for window in windows:
        for weights, model in models.items():
            logprobs = model(window[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
            if weights is None:
                plain, probabilities = logprobs, logprobs.exp()
            loss = -logprobs.gather(1, window[1:, None]).mean()
            divergence = (probabilities * (plain - logprobs)).sum(1).mean()
            agreement = (logprobs.argmax(1) == plain.argmax(1)).float().mean()
            sums[weights] += torch.stack((loss, divergence, agreement)).cpu()

    print(f"{windows[:, 1:].numel()} predicted tokens")
    print(
        "| `weights` | Perplexity | Cost | KL divergence | Same top token |\n|---|---|---|---|---|"
    )
    for weights, total in sums.items():
        loss, divergence, agreement = (total / len(windows)).tolist()
        cost = math.exp(loss - sums[None][0] / len(windows)) - 1
        cells = f"{math.exp(loss):.2f} | {cost:+.1%} | {divergence:.4f} | {agreement:.1%}"
        print(f"| {weights} | {cells} |")


if __name__ == "__main__":
    main()
