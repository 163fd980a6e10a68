"""Removes what changes in a tool result by itself, and keeps what shows progress."""

import re

_END_CHARS = 2000  # at each end of a result, where ids, times and failures appear
_FAILURE = re.compile(
    r"^Exit code: (?!0\b)|\b(?:error|fatal|failed|exception|traceback|timed out)\b(?!\W{0,3}"
    r"(?:0|null|false|none)\b)",
    re.I | re.M,
)

_TIME = (
    r"\d{4}[-/]\d\d[-/]\d\dT?|\d\d?:\d\d(?::\d\d)?(?:[.,]\d++)?(?: ?[AP]M\b)?"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b"
    r"|\b1[6-9]\d{8}(?:\d{3}){0,3}(?:\.\d++)?\b(?! ?(?:bytes|rows|b\b))"  # a Unix time
)
_DURATION = (
    r"(?<![\w.])(?:\d++(?:\.\d++)?"
    r"(?:[nµum]?s|[mh](?=\d)|\ ?(?:ms|s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|hours?)))++\b"
    r"|\b(?:elapsed|duration|latency|took|uptime|time)\w{0,12}\W{1,4}\d++(?:\.\d++)?(?![:\w-])"
)
_IDENTIFIER = (
    # Any value with a digit, after a name that ends in "id".
    r"(?:\b(?:uu|gu|p|s|tx)?id|[_-]id|(?-i:[a-z]I[dD]))\W{1,4}(?=[a-z_-]{0,40}\d)[\w-]++"
    r"|\b(?:req(?:uest)?|trace|correlation)[ _-]?id\W{1,4}[\w-]++"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    # Letters and digits that alternate as only random text does, and not in a file name.
    r"|(?<![a-z0-9])(?=[a-z0-9]{6})"
    r"(?:(?=\d*+[a-f])(?=[a-f]*+\d)[0-9a-f]++|[a-z]*+\d++[a-z]++\d[a-z0-9]*+)(?![a-z0-9]|\.[a-z])"
    r"|(?<![\w.-])[a-z]{2,8}_\d{4,}+(?![\w.])"
)
_RETRY_COUNTER = r"\b(?:attempts?|retry|retries|try)\W{0,3}\d++(?:/| of )\d++"
_CHECKSUM = r"\b(?:sha\d*+|md5|checksum)\W{1,3}\w++"  # it changes only with the content
_WORK = "remaining|left|done|completed?|processed|copied|passed|pending|queued?|ready|progress"
_COUNT = (
    rf"\b(?:{_WORK}|position|step|epoch|line)\W{{1,3}}\d++"
    rf"|\b\d++(?:\.\d++)?(?: ?%|/\d++| of \d++| ?[kmgt]i?b\b| bytes|(?: \w++)? (?:{_WORK})\b)"
)
_WORD_WITH_DIGIT = r"\b(?=[a-z_]*+\d|[a-f]{4,}+-)[\w.-]++"

# In each pattern, group 1 is what stays.
_SUCCESS_NOISE = re.compile(rf"({_CHECKSUM})|{_TIME}|{_DURATION}|{_IDENTIFIER}", re.I)
_FAILURE_NOISE = re.compile(
    rf"{_TIME}|{_RETRY_COUNTER}|{_IDENTIFIER}|({_CHECKSUM}|{_COUNT})|{_WORD_WITH_DIGIT}", re.I
)


def is_failure(result: str) -> bool:
    return bool(_FAILURE.search(result[:_END_CHARS]) or _FAILURE.search(result[-_END_CHARS:]))


def normalize_tool_result(result: str, *, is_failure: bool) -> str:
    """Remove ids, times and durations. In a failure, remove any number that is no progress."""
    noise = _FAILURE_NOISE if is_failure else _SUCCESS_NOISE

    def remove_noise(text: str) -> str:
        return " ".join(noise.sub(lambda match: match[1] or "", text).split())

    if len(result) <= 2 * _END_CHARS:
        return remove_noise(result)
    # Cut at line ends, so that noise of another length does not shift the middle part.
    head_end = result.find("\n", _END_CHARS, _END_CHARS + 200) + 1 or _END_CHARS
    tail_start = result.rfind("\n", -_END_CHARS - 200, -_END_CHARS) + 1 or len(result) - _END_CHARS
    tail_start = max(tail_start, head_end)
    return (
        remove_noise(result[:head_end])
        + result[head_end:tail_start]
        + remove_noise(result[tail_start:])
    )
