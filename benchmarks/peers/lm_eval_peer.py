"""lm-evaluation-harness as a server: a JSON request on each line in, and its results out.

A request has `batch_size`, and either `pairs` of a context and a continuation or `prompts`.
"""

import contextlib
import json
import sys
import time


def main() -> None:
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # a library's prints must not pass for replies
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        model = HFLM(sys.argv[1], device="cpu", dtype="float32")
        for line in sys.stdin:
            request = json.loads(line)
            model.batch_size_per_gpu = request["batch_size"]
            start = time.perf_counter()
            if "pairs" in request:
                asked = [Instance("loglikelihood", {}, tuple(p), 0) for p in request["pairs"]]
                found = [total for total, _ in model.loglikelihood(asked, disable_tqdm=True)]
            else:
                until = {"until": ["\n"], "max_gen_toks": 32, "do_sample": False}
                asked = [Instance("generate_until", {}, (p, until), 0) for p in request["prompts"]]
                found = model.generate_until(asked, disable_tqdm=True)
            reply = {"found": found, "seconds": time.perf_counter() - start}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
