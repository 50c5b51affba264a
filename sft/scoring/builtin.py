"""The score functions that `--score` knows by name."""


def exact(predictions: list[str], references: list[str]) -> dict[str, float]:
    """The share of answers that equal their reference, white space at either end aside."""
    hits = sum(p.strip() == r.strip() for p, r in zip(predictions, references, strict=True))
    return {"final": hits / len(references)}


BUILT_IN = {"exact": exact}
