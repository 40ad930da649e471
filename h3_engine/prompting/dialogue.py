"""Converts quoted speech in English prose to H3's speaker ids and dialogue tags."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from h3_engine.prompting.template import SPEAKER

_VERBS = (
    "says?|said|tells?|told|repl(?:y|ies|ied)|cries|cried|sings?|sang|adds?|(?:announce|declare)[sd]?"
    "|(?:ask|answer|shout|yell|scream|whisper|exclaim|explain|mutter|murmur|respond)(?:s|ed)?"
)
_MANNER = r"(?P<manner>(?: [\w'-]{1,30}){0,8})"
_OPENING_QUOTES, _CLOSING_QUOTES = '"“„«»「『', '"”“»«」』'
_WORDS = rf"[^{_OPENING_QUOTES}{_CLOSING_QUOTES}\n]{{1,1000}}"
_QUOTE = f"(?P<mark>[{_OPENING_QUOTES}])(?P<words>{_WORDS})(?P<end_mark>[{_CLOSING_QUOTES}])"
_VERB_THEN_QUOTE = re.compile(rf"\b(?P<verb>{_VERBS}){_MANNER}[,:]?(?: |(?=[「『])){_QUOTE}")
_SUBJECT = r"(?P<who>[\w'-]{1,30}(?: [\w'-]{1,30}){0,3})"
# A second quotation continues the same speech, unless it has an attribution of its own.
_CONTINUATION = (
    rf"(?:[.,] [{_OPENING_QUOTES}](?P<more>{_WORDS})[{_CLOSING_QUOTES}]"
    rf"(?!(?<=[,?!].)(?: [\w'-]{{1,30}}){{0,4}} (?:{_VERBS})\b)|\.)"
)
_QUOTE_THEN_VERB = (
    re.compile(rf"{_QUOTE}(?<=[,?!].) {_SUBJECT} (?P<verb>{_VERBS}){_CONTINUATION}"),
    re.compile(rf"{_QUOTE}(?<=[,?!].) (?P<verb>{_VERBS}) {_SUBJECT}{_CONTINUATION}"),
)
_SCREENPLAY_LINE = re.compile(
    rf"(?:^|(?<=[\].!?{_CLOSING_QUOTES}] ))(?P<who>[A-Z][\w'-]{{0,30}}(?: [A-Z0-9][\w'-]{{0,30}}){{0,2}}): "
    rf"(?=[{_OPENING_QUOTES}])",
    re.MULTILINE,
)
# What these "say" is visible text and not speech, which the model expects in plain quotes.
_TEXT_SURFACE = "(sign|banner|label|poster|screen|caption|title|text|note|card|shirt|board)s?"
_VISIBLE_TEXT = re.compile(rf"\b({_TEXT_SURFACE} (that|which)|(?<!holding a )(?<!wearing a ){_TEXT_SURFACE}) $")
# Any other thing "that says" a phrase without final punctuation also shows text, unless it is one of these.
_SPEAKING_NOUN = "man|woman|boy|girl|child|kid|person|someone|voice|character|robot|parrot|toy|doll|puppet"
_THING_THAT = re.compile(rf"\b(?!(?:{_SPEAKING_NOUN})s?\b)\w+,? (?:that|which) $")
_LANGUAGE_BY_QUOTE_MARK = {"„": "German", "»": "German", "«": "French"}
_PRONOUNS = ("he", "she", "they", "it")
_SENTENCE_END = re.compile(rf"[.!?\n][{_CLOSING_QUOTES}]?|[」』]|</d>|\[Shot \d+\]|\d{{3}},")
_LANGUAGES = "English|Chinese|Japanese|Korean|Arabic|French|German|Italian|Portuguese|Russian|Spanish"
_SCRIPTS = {  # kana come first, since Japanese has Chinese characters too
    "Japanese": "[\u3040-\u30ff]",
    "Korean": "[\uac00-\ud7af]",
    "Chinese": "[\u4e00-\u9fff]",
    "Russian": "[\u0400-\u04ff]",
    "Arabic": "[\u0600-\u06ff]",
    "Spanish": "[¿¡]",
}


@dataclass
class SpeakerTracker:
    """Assigns speaker ids, guessing from the start of a sentence whether its speaker has spoken before."""

    max_explicit_id: int  # the highest id that the user wrote
    speakers: dict[int, set[str]] = field(default_factory=dict)  # the words that each was introduced with
    last_id: int = 0
    ids_by_quotation: dict[tuple[str, str], int] = field(default_factory=dict)  # a repeated window keeps its ids

    @classmethod
    def from_prompts(cls, prompts: Iterable[str]) -> "SpeakerTracker":
        """Return a tracker for all prompts of one video, whose speakers keep their ids from window to window."""
        explicit_ids = (ids for prompt in prompts for ids in SPEAKER.findall(prompt))
        return cls(max((int(number) for ids in explicit_ids for number in re.findall(r"\d+", ids)), default=0))

    def assign_id(self, prefix: str, verb: str, quotation: str) -> int:
        """Return the id of the speaker of `quotation`. `prefix` is its sentence up to `verb`."""
        self.last_id = self.ids_by_quotation.get((prefix, quotation)) or self._find_or_add_speaker(prefix, verb)
        self.ids_by_quotation[prefix, quotation] = self.last_id
        return self.last_id

    def _find_or_add_speaker(self, prefix: str, verb: str) -> int:
        words = [word for word in re.findall(r"<[^<>]+>|\w+", prefix.lower()) if word not in ("the", "then")]
        name = set(words[:1] if words and words[0] in _PRONOUNS else words)
        known = (
            number
            for number, known_words in self.speakers.items()
            # The second condition finds Ben in "Ben smiles and says".
            if (name <= known_words and not name & {"a", "an", "another"}) or known_words == set(words[:1])
        )
        number = next(known, 0) if name else self.last_id
        continues_last_speaker = name <= set(_PRONOUNS) and not verb.startswith(("repl", "answer"))
        if not number and continues_last_speaker and self.last_id and self.speakers[self.last_id].isdisjoint(_PRONOUNS):
            number = self.last_id
        self.last_id = number or self.max_explicit_id + len(self.speakers) + 1
        self.speakers.setdefault(self.last_id, set()).update(name)
        return self.last_id


def find_untagged_speech(text: str) -> list[str]:
    """Return the quotations that `tag_speech` would tag."""
    text = _move_quote_after_verb(text)
    return [
        match["words"]
        for match in _VERB_THEN_QUOTE.finditer(text)
        if not _is_visible_text(_get_sentence_prefix(text, match), match["words"])
    ]


def tag_speech(text: str, tracker: SpeakerTracker | None = None) -> str:
    """Return `text` with its quoted speech tagged. Pass one `tracker` for all prompts of a video."""
    text = _move_quote_after_verb(text)
    tracker = tracker or SpeakerTracker.from_prompts([text])

    def tag_quote(match: re.Match[str]) -> str:
        prefix = _get_sentence_prefix(text, match)
        verb = match["verb"]
        words = match["words"].strip()
        if _is_visible_text(prefix, words):
            return match[0]
        if not SPEAKER.search(prefix):
            speaker = f"(S{tracker.assign_id(prefix, verb, words)})"
            verb = f"{verb} {speaker}" if prefix.endswith((" and ", " then ", ", ")) else f"{speaker} {verb}"
        return f"{verb}{match['manner']}: <d>[{_detect_language(match)}] {words}</d>"

    return _VERB_THEN_QUOTE.sub(tag_quote, text)


def _move_quote_after_verb(text: str) -> str:
    """Rewrite `"Run," she says.`, `"Run," says she.` and `She: "Run."` as `she says "Run."`"""

    def move_quote(match: re.Match[str]) -> str:
        more = (match["more"] or "").strip()
        words = match["words"] if more[:1].islower() else re.sub(",$", ".", match["words"])
        return f"{match['who']} {match['verb']} {match['mark']}{f'{words} {more}'.strip()}{match['end_mark']}"

    def insert_verb(match: re.Match[str]) -> str:
        is_heading = re.search(rf"\b(sub)?{_TEXT_SURFACE}$", match["who"], re.IGNORECASE)
        return match[0] if is_heading else f"{match['who']} says "

    for pattern in _QUOTE_THEN_VERB:
        text = pattern.sub(move_quote, text)
    return _SCREENPLAY_LINE.sub(insert_verb, text)


def _get_sentence_prefix(text: str, match: re.Match[str]) -> str:
    """Return the sentence up to the verb."""
    return _SENTENCE_END.split(text[max(0, match.start() - 300) : match.start()])[-1]


def _is_visible_text(prefix: str, words: str) -> bool:
    return bool(_VISIBLE_TEXT.search(prefix) or (_THING_THAT.search(prefix) and not re.search("[.!?。]$", words)))


def _detect_language(match: re.Match[str]) -> str:
    """Use the language that the sentence names, else the quotation's script, else its style of quotation marks."""
    if named := re.search(rf"\bin ({_LANGUAGES})\b", match["manner"]):
        return named[1]
    by_script = (language for language, script in _SCRIPTS.items() if re.search(script, match["words"]))
    return next(by_script, _LANGUAGE_BY_QUOTE_MARK.get(match["mark"], "English"))
