"""A score function for worked solutions, such as GSM8K's: `--score examples/last_number.py:score`."""

import re


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def score(predictions, references):
    found = [last_number(prediction) for prediction in predictions]
    right = [n is not None and n == last_number(r) for n, r in zip(found, references, strict=True)]
    return {"final": sum(right) / len(right), "has_a_number": sum(n is not None for n in found) / len(found)}
