"""How often `--match text` agrees with human verdicts. From the repository's root:

python -m benchmarks.grading FILE

FILE has a line of JSON for each answer, with `answers`, `response`, `system` and `correct`.
"""

import argparse
import json
from pathlib import Path

from reslens.tasks.grading.rules import RuleGrader
from reslens.workflows.stored.regrade import agreement_between

TEXT = RuleGrader.of("text")


def by_text_rule(reply: str, answers: list[str]) -> bool:
    return TEXT.match(reply, answers) is not None


def by_substring(reply: str, answers: list[str]) -> bool:
    return any(answer.lower() in reply.lower() for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare graders with human verdicts.")
    parser.add_argument("file", type=Path)
    with parser.parse_args().file.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    verdicts = [record["correct"] for record in records]
    print("| grader | system | answers | agreement | kappa | too lenient | too strict |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, grader in {"--match text": by_text_rule, "substring": by_substring}.items():
        grades = [grader(record["response"], record["answers"]) for record in records]
        for system in ["all", *sorted({record["system"] for record in records})]:
            rows = [i for i, record in enumerate(records) if system in ("all", record["system"])]
            result = agreement_between([verdicts[i] for i in rows], [grades[i] for i in rows])
            assert result is not None
            print(
                f"| {name} | {system} | {result.compared:,} | {result.share:.1%} | "
                f"{result.kappa:.3f} | {result.newly_correct} | {result.newly_wrong} |"
            )


if __name__ == "__main__":
    main()
