"""A score function that scores each row and reads its columns: `--score examples/by_intent.py:score`.

It is for rows such as SNIPS's, where the answer is a JSON object and the column `res` names the intent.
"""

import json


def same_json(prediction, reference):
    try:
        return json.loads(prediction) == json.loads(reference)
    except ValueError:
        return False


def score(predictions, references, rows):
    right = [same_json(p, r) for p, r in zip(predictions, references, strict=True)]
    # None leaves a row out of a score.
    by_intent = {
        intent: [hit if row["res"] == intent else None for hit, row in zip(right, rows, strict=True)]
        for intent in sorted({row["res"] for row in rows})
    }
    return {"final": right, **by_intent}
