"""Tokens a second with and without n-gram drafts, on tasks that mostly copy their prompt.

    python scripts/time_drafts.py [MODEL] [--drafts 3 5] [--rounds 3]

The engines take turns, in this process. A figure is output tokens over the whole time, the
prompt's included, and the median of the rounds.
"""

import argparse
import statistics
import time
from collections import defaultdict

from fleetwing import LLM, SamplingParams

LETTER = (
    "Dear neighbours, the water will be switched off on Tuesday between nine and noon, while the "
    "main pipe in the cellar is replaced. Please fill a few bottles on the evening before, and "
    "keep the stairs to the cellar clear. The workers will need the parking space next to the "
    "bins. If the water looks brown afterwards, let it run for a minute or two. The lift is not "
    "affected. Anyone who needs help carrying water may ring at the caretaker's door on the "
    "ground floor. We are sorry for the trouble, and we hope that this will end the leaks which "
    "have bothered us since the winter."
)
CODE = '''def summarize(orders, rate):
    """Add up the orders of each customer."""
    totals = {}
    for order in orders:
        if order.cancelled:
            continue
        amount = order.price * order.quantity
        if order.currency != "EUR":
            amount = amount * rate[order.currency]
        totals[order.customer] = totals.get(order.customer, 0) + amount
    best = max(totals, key=totals.get)
    print(f"{len(totals)} customers, of whom {best} spent the most")
    return totals'''
TASKS = {
    "letter": f"Repeat this letter word for word, but with Friday for Tuesday.\n\n{LETTER}",
    "code": f"Rename `totals` to `sums` in this function, and give the new code.\n\n{CODE}",
    "story (no copying)": "Write a story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", type=int, nargs="+", default=[3, 5])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = {
        count: LLM(
            args.model,
            kv_cache_tokens=2048,
            enable_prefix_caching=False,
            speculative_config={"method": "ngram", "num_speculative_tokens": count}
            if count
            else None,
        )
        for count in [0, *args.drafts]
    }
    greedy = SamplingParams(temperature=0, max_tokens=128)
    for name, task in TASKS.items():
        rates, replies, accepted = defaultdict(list), {}, {}
        for _ in range(args.rounds + 1):  # The first records the steps.
            for count, llm in engines.items():
                before, start = llm.stats, time.perf_counter()
                (result,) = llm.chat([{"role": "user", "content": task}], greedy, use_tqdm=False)
                replies[count] = result.outputs[0].token_ids
                rates[count].append(len(replies[count]) / (time.perf_counter() - start))
                right = llm.stats.accepted_tokens - before.accepted_tokens
                accepted[count] = f"{right} of {llm.stats.drafted_tokens - before.drafted_tokens}"
        plain = statistics.median(rates[0][1:])
        for count in engines:
            rate = statistics.median(rates[count][1:])
            same = "the same" if replies[count] == replies[0] else "other"
            print(
                f"{name}, {count} drafts: {rate:.1f} tokens/s ({rate / plain:.2f} times), "
                f"{accepted[count]} accepted, {len(replies[count])} tokens, {same} output"
            )


if __name__ == "__main__":
    main()
