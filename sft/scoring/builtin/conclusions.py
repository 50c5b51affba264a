"""The places where an answer marks its result: a box, or GSM8K's `####`."""

import regex

_BOX = regex.compile(r"\\boxed\s*(\{((?:[^{}]++|(?1))*+)\})")
_EMPTY_BOX = regex.compile(r"\\boxed\s*\{\s*\}")
_JOINED = regex.compile(r"(?:[\s$,;]|\\[()]|and|or)*+")
_NUMBERED_HEADING = regex.compile(
    r"""
    ^[ ]*+\#++[ *]*+
    (?: (?i:step|part)[ ]\d++[.):]?
      | \d++(?:\.\d++)*+ (?: [.):](?=[ *]++\p{L}) | (?=[ ]\p{Lu}\p{Ll}.*+\n\s*+\S) )
      # A count that words follow, above more working and not a new question. One word alone is a unit.
      | \d++ (?=
            (?: (?:st|nd|rd|th|-\p{L}++)[ ] | [ ](?!(?:and|or|sqrt|pi)\b)\p{L}{2,}+(?:[ ]|(?=:)) ) [\p{L}:]
            .*+\n(?!\s*+Q(?:uestion)?\b)[^\d\\$]*+[\d\\$]
        )
    )
    """,
    regex.VERBOSE | regex.MULTILINE,
)
_MARKED = regex.compile(
    r"(?<!#)####(?!#)[ \t*]*+(?i:(?:the )?(?:final )?answer(?: is)?[ *:]*+)?((?=[-+.(\p{Sc}]*+[\d\\]).*+)"
)


def last_boxes(text: str) -> list[str]:
    """What the last box holds, after any that are joined to it as parts of one answer. An empty box is an echo."""
    text = _EMPTY_BOX.sub("", text)
    boxes: list[str] = []
    end = len(text)
    while (start := text.rfind("\\boxed", 0, end)) >= 0 and (box := _BOX.match(text, start)):
        if boxes and not _JOINED.fullmatch(text[box.end() : end]):
            break
        boxes.append(box[2])
        end = start
    return list(dict.fromkeys(reversed(boxes)))


def without_heading_numbers(text: str) -> str:
    return _NUMBERED_HEADING.sub("", text)


def marked_line(text: str) -> str | None:
    """What follows the last `####` that stands before a result. Markdown begins a heading in the same way."""
    return next(reversed(_MARKED.findall(without_heading_numbers(text))), None)
