"""How a number is written in an answer: its digits, their groups, and a word for its scale, such as "million"."""

import re
from decimal import Decimal

_COMMA_GROUPS = r"(?!0)\d{1,3}(?:(?:,\d{3})+|(?:,\d\d){1,6},\d{3})(?!\d)(?:\.\d+)?"
_OTHER_GROUPS = (
    r"(?!0)\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}|\.\d{3}(?=\s?(?:€|(?i:eur(?:os?)?)\b))"
    r"|(?:['’_\u00a0\u202f]\d{3})+(?:[.,]\d+)?)(?!\d)"
)
_UNITS = {"兆조": 12, "亿億억": 8, "万萬만": 4, "千천": 3, "百백": 2, "十": 1}
_UNIT = r"(?:[亿億억万萬만千천百백十](?![克米瓦卡])|[兆조](?= ?[\d,千천百백]{1,9}[亿億억万萬만]))"
"""Not the 千 of 千克, a kilogram, nor the 조 of 3조 2항, an article of a law."""
_PART = r"\d{1,4}(?:,\d{3})?"
_COMPOUND = (
    rf"\d{{0,4}}(?:{_PART}{_UNIT}{{1,3}}(?:零|(?<=[조억만]) )?){{1,8}}{_PART}(?:\.\d+)?(?!\d|\.\d){_UNIT}{{0,3}}"
)
"""A sum of parts, as 3万5000 is in Chinese, Japanese and Korean."""
_EXPONENT = r"(?<!\w)\d+(?:\.\d+)?[eE][-+]?\d+\b"
_PLAIN = r"\d+(?:\.\d+|(?<!,\d)(?<!,\d\d),\d+(?!\d|,\d))?|(?<![\w.])\.\d+"
NUMBER = re.compile(
    rf"(?=[\d.])(?:(?P<exponent>{_EXPONENT})|(?P<compound>{_COMPOUND})|(?P<commas>{_COMMA_GROUPS})"
    rf"|(?P<other>{_OTHER_GROUPS})|{_PLAIN})"
)

_SCALES = {
    "十(?=[万萬亿億])": (1,),
    "hundreds?|百|백": (2,),
    "thousands?|grand|tsd|tausend|mille|mila|duizend|tys|ribu|nghìn|тыс\\w*|हज़?ार|ألف|آلاف|千(?![克米瓦卡])|천": (3,),
    "万|萬|만|หมื่น": (4,),
    "lakhs?|lacs?|लाख|แสน": (5,),
    "millions?|millionen|mill[oó]n(?:es)?|milh(?:ão|ões)|milion\\w*|miljo[en]\\w*|milyon|mn|mio|mln|juta|triệu"
    "|млн|миллион\\w*|مليون|ملايين|ล้าน": (6,),
    "crores?|करोड़?": (7,),
    "亿|億|억": (8,),
    "billions?|bn|bln|mill?[ijy]ard\\w*|milyar|miliar|bilh(?:ão|ões)|mrd|mld|mds?(?= ?€)|tỷ|млрд|миллиард\\w*|مليار": (
        9,
    ),
    "trillions?|tr?n|billionen|bill[oó]nes|billón|трлн|兆(?=[円元])|조(?= ?원)": (12,),
    "mil(?!-)": (3, 6),  # A thousand in Spanish and Portuguese, and a million in English.
}
"""The powers of ten for which each word may stand. No pattern here may hold a capturing group."""
_LETTERS = {"k": 3, "m": 6, "mm": 6, "b": 9, "t": 12}
_WORD = rf"[^\S\n]?-?(?i:{'|'.join(f'({words})' for words in _SCALES)})"
_END = r"(?:(?<![a-zA-Z])|(?![a-zA-Z\d]))"
SCALE = rf"(?:{_WORD}|[kKM]){_END}"
_MONEY_SCALE = rf"(?:{_WORD}|[^\S\n][kKMBT](?!-)|[kKMmbBT]|MM){_END}"
"""Elsewhere these letters are units and labels: 5m of cable, seat 5B."""
CURRENCY = r"(?:[$€£¥₹]|USD|EUR|GBP|dollars|euros)"
_MONEY_BEFORE = re.compile(rf"{CURRENCY}\s?$")
_MONEY_AFTER = re.compile(rf"\s?[a-zA-Z]{{1,2}}\s?{CURRENCY}(?!\d)")
_EUROS_WITH_A_DOT = re.compile(r"(?:€|EUR)\s?[1-9]\d{0,2}\.\d{3}$")
"""€1.859 is the price of a litre in Ireland, and of a laptop in Germany."""
_SIGN = re.compile(r"(?<![\w%)\]*/+=−–-])[-−]\Z")
_LONGEST = 60


def values_of(number: re.Match[str]) -> list[float]:
    """Return what a match of `NUMBER` may stand for, without its sign. Only an ambiguous one gives two values."""
    if number["exponent"]:
        return [float(number[0])]
    if number["compound"]:
        # A lone last digit counts tenths of the unit before it in Chinese, and ones in Japanese: 3万5.
        spellings = (number[0], re.sub(r"([亿万萬千百])(\d)$", r"\g<1>0.\2\1", number[0]))
        return sorted({float(_sum_of_parts(re.sub("[, 零]", "", text))) for text in spellings})
    digits = re.sub(r"[^\d.]" if number["commas"] else r"[^\d.,]", "", number[0])
    if number["other"] and re.match(r"\d+\.", number[0]):
        digits = digits.replace(".", "")
    powers = _powers(number)
    if powers == [0] and _EUROS_WITH_A_DOT.search(number.string, max(number.start() - 4, 0), number.end()):
        powers.append(3)
    # 1.1 * 1000 is a little more than 1100.
    return [float(f"{digits.replace(',', '.')}e{power}") for power in powers]


def _sum_of_parts(text: str) -> Decimal:
    for signs, power in _UNITS.items():
        if unit := re.search(f"[{signs}]", text):
            return _sum_of_parts(text[: unit.start()] or "1") * Decimal(10**power) + _sum_of_parts(text[unit.end() :])
    return Decimal(text or 0)


def _powers(number: re.Match[str]) -> list[int]:
    """Return the powers of ten that may follow a number, as in "5k" and "2 hundred thousand"."""
    text = number.string
    start, end = number.span()
    powers = {0}
    is_money = _MONEY_BEFORE.search(text[max(start - 4, 0) : start]) or _MONEY_AFTER.match(text, end)
    while scale := re.compile(_MONEY_SCALE if is_money else SCALE).match(text, end):
        more = list(_SCALES.values())[scale.lastindex - 1] if scale.lastindex else [_LETTERS[scale[0].lower().strip()]]
        powers = {power + each for power in powers for each in more}
        end = scale.end()
    return sorted(powers)


def is_part_of_a_number(text: str, start: int, end: int) -> bool:
    """Whether this stretch of the text begins or ends inside another number, as "$12" does in "$120" and "$12k".

    Zeros that change no value do not make it another, as in "$12.00" and "09:30", but not in "3.11.10".
    """
    for number in NUMBER.finditer(text, max(start - _LONGEST, 0), end + _LONGEST):
        first, last = number.span()
        is_a_version = text[first - 1 : first] == "."
        if first < start < last and text[first:start].strip("0"):
            return True
        if first == start and _SIGN.search(text, max(start - 1, 0), start):
            return True
        zeros = r"[.,]00?|\.0{4,}" if "." not in text[first:end] else "0+"
        if first < end < last and (is_a_version or not re.fullmatch(zeros, text[end:last])):
            return True
        if last == end and _MONEY_BEFORE.search(text, start, first) and _powers(number) != [0]:
            return True
    return False
