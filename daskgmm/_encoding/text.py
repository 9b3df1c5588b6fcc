"""Tells text that is a category from text that holds numbers, dates or IDs."""

from __future__ import annotations

import re
from collections.abc import Hashable

from daskgmm._encoding.levels import Levels

# A column holds numbers or dates if more than this share of its levels read as such. The levels
# "0", "1", "2" and "3+" stay a category.
_READABLE_SHARE = 0.8
# Up to this many levels such as "36 months" are a category. More are measurements with a unit.
_MOST_LEVELS_WITH_A_UNIT = 30

_PLACEHOLDER = re.compile(r"\W*(n\W?[ad]|nan|nat|null|none|missing|unknown|inf)?\W*", re.I)
_DIGITS = r"(\d+|\d{1,3}([,.'’_\s]\d{2,3})*[,.'’_\s]\d{3})([.,]\d*)?|[.,]\d+"
_NUMBER = re.compile(rf"[-+−(<>$€£¥₹\s]*({_DIGITS})(e[-+]?\d+)?[-)%$€£¥₹\s]*", re.I)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d\b.*"
_DAYS = (
    r"\d{4}[-/.](0?[1-9]|1[0-2])([-/.]\d{1,2})?",  # 2024-03-01 and 2024-03
    r"(\d{1,2}[-/.])?\d{1,2}[-/.](19|20)\d\d",  # 1.3.2024 and 03/2024
    r"\d{1,2}[-/]\d{1,2}[-/]\d\d|\d\d\.\d\d\.\d\d",  # 3/1/24 and 01.03.24
    rf"(\d{{1,2}}\W*)?{_MONTH}\W*(\d{{1,2}}\w{{0,2}}\W+)?\d{{2,4}}",  # 1 Mar 24 and March 1, 2024
)
_DATE = re.compile(rf"([a-z]{{3,9}},?\s)?({'|'.join(_DAYS)})(,?[\sT]{_TIME})?|{_TIME}", re.I)

AS_CATEGORY = "If it is a category, name it in `categorical_features`"
AS_NUMBERS = (
    "If these are numbers, convert them or read them as such (see read_csv's sep=, decimal=, "
    "thousands= and na_values=)"
)


def why_not_a_category(name: Hashable, levels: Levels, is_declared: bool) -> str | None:
    """What is wrong with a column that has these levels, and what to do. None if it is usable.

    A column that the user has declared categorical may hold numbers or dates, but not IDs.
    """
    texts = [] if is_declared else [x for x in levels.labels if isinstance(x, str)]
    texts = [text for text in texts if not _PLACEHOLDER.fullmatch(text)]
    if _mostly_match(_NUMBER, texts) or _are_measurements(texts):
        example = next((text for text in texts if not text.isdigit()), texts[0])
        return (
            f"Column {name!r} holds text that reads as numbers, such as {example!r}. "
            f"{AS_NUMBERS}. {AS_CATEGORY}. Or leave it out with `columns=`."
        )
    if _mostly_match(_DATE, texts):
        return (
            f"Column {name!r} holds text that reads as dates or times, such as {texts[0]!r}. "
            f"Parse them with to_datetime and turn them into numbers. {AS_CATEGORY}. Or leave it "
            "out with `columns=`."
        )
    if levels.is_identifier:
        return (
            f"Column {name!r} is categorical, but nearly all of its values are distinct, as an "
            "ID's are. Leave it out with `columns=`, or group its values."
        )
    return None


def _mostly_match(pattern: re.Pattern[str], texts: list[str]) -> bool:
    return sum(bool(pattern.fullmatch(text)) for text in texts) > _READABLE_SHARE * len(texts)


def _are_measurements(texts: list[str]) -> bool:
    """Whether the texts are many different numbers with one unit, such as "12.5 kg"."""
    if len(texts) <= _MOST_LEVELS_WITH_A_UNIT or not (number := _NUMBER.match(texts[0])):
        return False
    unit = texts[0][number.end() :]
    return _mostly_match(_NUMBER, [text.removesuffix(unit) for text in texts])
