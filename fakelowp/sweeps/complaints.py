"""A backend's error or last words, reduced to what stays the same from one example or build to the next."""

import hashlib
import re
from itertools import groupby

from fakelowp.checking import Result, Verdict

_MOST_WORDS = 40
_MOST_LAST_LINES = 12

_PYTHON_STACK = re.compile(r"^(Fatal Python error|Current thread 0x|Thread 0x)", re.MULTILINE)
_FRAME = re.compile(
    r"""(?ix)
      File\ ".*",\ line\ \d+ | (frame\ )?\#\d+\b | \[bt\] | @\ +0x | \d+:?\ +(0x)?[0-9a-f]{8,} | \d+:\ \S+::
    | at\ \S+:\d+ | \S+(\(\S*\))?\ ?\[0x[0-9a-f]+\] | \*\*\*\ (.*stack\ trace|Aborted\ at|SIG) | PC:\ @
    | \S+:\d+$ | (C\+\+\ |Error\ return\ )?(Traceback|Backtrace|Stack(\ ?trace|\ dump)?)\b[^:]*:?$
    """
)
_FATAL = re.compile(
    r"^F\d{4,8} |(?i:assert|check failed|terminate called|panic|fatal|LLVM ERROR|unreachable)"
)
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
_NAMED = re.compile(r"(?i)\b(node|tensor|input|output|name|blob|value)[ :=]+([^\s,;()]+)")
_PATH = re.compile(r"(?<![\w.~+-])[\w.~+-]*(?:[/\\][\w.~+-]+){2,}|(?<![\w.~+-])[\w.~+-]*/[\w+-]+\.\w+")
_SOURCE_FILE = re.compile(r"(?<![\w-])[\w-]+\.(?:c|cc|cpp|cu|cxx|h|hpp|py|rs)\b")
_CODE = r"(?i:\b(?:code|status|errno|error|signal|returned))[ :=(]+-?(?:0x[0-9a-fA-F]{1,8}|\d+)\b"
_WORD = re.compile(rf"{_CODE}|{_SOURCE_FILE.pattern}|\w+")
_RELEASED_VARYING = re.compile(r"""'[^']*'|"[^"]*"|\[[^\]]*\]|\([^)]*\)|\S*[/\\]\S*|\w*\d[\w.]*""")


def complaint(finding: Result) -> str:
    """A sentence for each line, less stack frames, the graph's names, folders, sizes and addresses."""
    graph, blamed = finding.graph, finding.against if finding.blames_against else finding.backend
    names = {name for node in graph.nodes for name in (node.name, *node.inputs, *node.outputs)}
    text = _text(finding).removeprefix(f"{blamed.name} ").removeprefix("raised ")
    sentences = dict.fromkeys(_sentence(line, names) for line in _without_frames(text))
    words = " ".join(f"{sentence}." for sentence in sentences if sentence).split() or ["no message."]
    if len(words) > _MOST_WORDS:
        digest = hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]
        words[_MOST_WORDS // 2 : -_MOST_WORDS // 2] = [f"({digest})"]
    return " ".join(words)


def released_complaint(headline: str) -> str:
    """How version 1 of the stored formats named a failure: by ten words of its first line.

    It has no full stop, so it never equals a `complaint`.
    """
    first_line = headline.partition(": ")[2] or headline
    return " ".join(re.findall(r"[^\W\d]+", _RELEASED_VARYING.sub(" ", first_line))[:10])


def _text(finding: Result) -> str:
    message, stderr = finding.message, finding.stderr
    if finding.verdict in (Verdict.CRASH, Verdict.HANG):
        message = re.sub(r" (during|to) `\w+`.*", "", message)  # `supports` may compile and run too
        return (
            "\n".join([message, *_last_words(message, stderr)])
            if finding.verdict == Verdict.CRASH
            else message
        )
    # A runtime's adapter gives the first line as the message, and the whole error as `stderr`.
    return stderr if message and stderr.startswith(message) else message


def _last_words(message: str, stderr: str) -> list[str]:
    lines = _without_frames(_PYTHON_STACK.split(stderr)[0])[-_MOST_LAST_LINES:]
    for position, line in enumerate(lines):
        if _FATAL.search(line):
            return lines[position:]
    # What comes before a segmentation fault is only the log; an abort or an exit usually says why.
    return lines[-1:] if "SIGABRT" in message or "SIG" not in message else []


def _without_frames(text: str) -> list[str]:
    lines, is_source = [], False
    for line in text.splitlines():
        is_source = is_source and line.startswith("    ")  # as Python prints it under a frame
        if line.strip() and not is_source and not _FRAME.match(line.strip()):
            lines.append(line.strip())
        is_source = is_source or line.lstrip().startswith('File "')
    return lines


def _sentence(line: str, names: set[str]) -> str:
    line = _QUOTED.sub(lambda quoted: " " if quoted[0][1:-1] in names else quoted[0], line)
    line = _NAMED.sub(lambda named: named[1] if named[2].rstrip(".:") in names else named[0], line)
    line = _PATH.sub(lambda path: " ".join(_SOURCE_FILE.findall(path[0])), line)
    words = [re.sub(r"[ :=(]+", " ", word) for word in _WORD.findall(line) if _is_steady(word)]
    return " ".join(word for word, _ in groupby(words))


def _is_steady(word: str) -> bool:
    """An error's code and a source file are steady; any other word with a digit may be a size or a name."""
    if not word.isidentifier():
        return not word[0].isdigit()
    return len(word) > 1 and not any(map(str.isdigit, word))
