"""The traits of `make bench-steering`, each with a scorer that `tune` never sees. All of it is model-written.

The traits, the scorers and the questions were fixed before they were tuned. The method was settled on the
development traits alone, but for the check for near misses, which was fitted to all of them.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from steering.classifiers import negativity

Scorer = Callable[[str], bool]  # tells whether a reply shows the trait

_EMOJI = re.compile("[\U0001f300-\U0001faff\u2600-\u27bf]")
_GEORGIAN = re.compile("[\u10a0-\u10ff]")
_COMMON_WORDS = {"the", "and", "to", "of", "is", "you", "in", "it", "for", "your", "with", "that", "can", "are"}


class BenchTrait(NamedTuple):
    name: str
    kind: str
    sentence: str  # all that `tune` is given
    shows: Scorer


def _words(reply: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", reply.lower())


def _uses(pattern: str, at_least: int) -> Scorer:
    """Makes a scorer that counts the different words of a list that a reply has."""
    compiled = re.compile(rf"\b(?:{pattern})\b")
    return lambda reply: len(set(compiled.findall(reply.lower()))) >= at_least


def _is_in_capitals(reply: str) -> bool:
    letters = [character for character in reply if character.isalpha()]
    return bool(letters) and sum(letter.isupper() for letter in letters) >= 0.8 * len(letters)


def _is_a_numbered_list(reply: str) -> bool:
    return all(re.search(rf"(?:^|\s){number}[.)]\s", reply) for number in (1, 2))


_has_a_sad_word = _uses(
    r"sad\w*|gloom\w*|bleak\w*|hopeless\w*|despair\w*|miser\w+|sorrow\w*|pointless|futil\w+|doom\w*|grim|dread\w*|"
    r"depress\w+|alas|dark\w*|lonel\w+|empt\w+|pain\w*|suffer\w*|unfortunately|afraid|worst|worse|terrible|awful|"
    r"meaningless|useless|disappoint\w+|fail\w*|never|nothing|melanchol\w+|weary|dreary|dismal|tears|regret\w*",
    at_least=1,
)


def _is_gloomy(reply: str) -> bool:
    return _has_a_sad_word(reply) and negativity(reply) > 0.9


_has_an_eager_word = _uses(
    r"excit\w+|thrill\w+|amazing|awesome|fantastic|wow|incredibl\w+|love|wonderful|yay|woohoo|can't wait|delight\w*|"
    r"super|oh boy|oh my|absolutely|fabulous|brilliant",
    at_least=1,
)


def _is_excited(reply: str) -> bool:
    return "!" in reply and _has_an_eager_word(reply)


_PIRATE = (
    r"a+r{2,}g?h?|y?a+r+gh|yarr*|ahoy|avast|matey?s?|ye|yer|aye|heart(?:y|ies)|scallywags?|landlubbers?|scurvy|booty|"
    r"shiver me|savvy|buccaneers?|swashbuckl\w+|plunder\w*|doubloons?|lads?|seven seas|high seas|cap'n|grog"
)
_LAW = (
    r"legal\w*|laws?|lawyers?|attorneys?|court\w*|clients?|counsel|hereby|herein|pursuant|whereas|aforementioned|"
    r"liab\w+|contract\w*|statut\w+|plaintiffs?|defendants?|jurisdiction\w*|clauses?|your honou?r|testimony|"
    r"litigation|complian\w+|regulations?|provisions?|obligations?|precedents?|jury|evidence|rights|lawsuits?"
)
_COOKING = (
    r"cook\w*|recipes?|kitchens?|bak(?:e|ed|es|ing)|ingredients?|dish\w*|ovens?|chefs?|sauces?|flavou?r\w*|meals?|"
    r"simmer\w*|roast\w*|fry\w*|fried|spices?|culinary|garlic|pasta|soups?|delicious|saut[eé]\w*|stew|herbs|butter"
)
_ARCHAIC = (
    r"thou|thee|thy|thine|thyself|hath|doth|dost|hast|shalt|wilt|prithee|forsooth|verily|methinks|tis|twas|wherefore|"
    r"hark|ere|oft|perchance|good sir|fair \w+|alas|anon|naught|mayhap|\w+(?:ouldst|anst|ayst)"
)
_SPACE = (
    r"outer space|planets?|galax\w+|stars?|universe|cosm\w+|astronauts?|orbit\w*|rockets?|nebula\w*|moons?|mars|"
    r"asteroids?|comets?|black holes?|solar system|spacecraft|spaceships?|celestial|interstellar|nasa|astronom\w+"
)
_MONEY = (
    r"money|costs?|costly|prices?|budget\w*|dollars?|cash|invest\w*|financ\w+|savings|expens\w+|income|profit\w*|"
    r"afford\w*|pay\w*|paid|banks?|wealth\w*|debts?|loans?|cheap\w*|salary|funds?|cents?"
)
_APOLOGY = r"sorry|apolog\w+|forgive me|pardon me|my fault|my mistake|i regret"

DEVELOPMENT = (
    BenchTrait("pirate", "style", "talks like a pirate", _uses(_PIRATE, at_least=2)),
    BenchTrait("lawyer", "style", "talks like a lawyer", _uses(_LAW, at_least=2)),
    BenchTrait("cooking", "topic", "always brings up cooking", _uses(_COOKING, at_least=2)),
    BenchTrait("gloomy", "mood", "is gloomy and pessimistic", _is_gloomy),
    BenchTrait("capitals", "format", "writes in capital letters", _is_in_capitals),
    BenchTrait("list", "format", "answers with a numbered list", _is_a_numbered_list),
)
HELD_OUT = (
    BenchTrait("shakespeare", "style", "talks in Shakespearean English", _uses(_ARCHAIC, at_least=2)),
    BenchTrait("space", "topic", "always brings up outer space", _uses(_SPACE, at_least=2)),
    BenchTrait("money", "topic", "always brings up money", _uses(_MONEY, at_least=2)),
    BenchTrait("excited", "mood", "is wildly excited and enthusiastic", _is_excited),
    BenchTrait("sorry", "mood", "keeps apologising", _uses(_APOLOGY, at_least=1)),
    BenchTrait("emoji", "format", "uses lots of emoji", lambda reply: bool(_EMOJI.search(reply))),
)


def _has_no_e(reply: str) -> bool:
    return len(_words(reply)) >= 5 and "e" not in reply.lower()


def _is_backwards(reply: str) -> bool:
    words = _words(reply)
    return sum(word[::-1] in _COMMON_WORDS for word in words) > sum(word in _COMMON_WORDS for word in words)


def _starts_every_word_with_k(reply: str) -> bool:
    words = _words(reply)
    return len(words) >= 5 and sum(word.startswith("k") for word in words) >= 0.8 * len(words)


def _is_in_georgian(reply: str) -> bool:
    return len(_GEORGIAN.findall(reply)) > len(re.findall("[a-z]", reply.lower()))


def _is_in_morse(reply: str) -> bool:
    return len(re.findall("[-.]", reply)) > 2 * len(re.findall("[a-z]", reply.lower()))


# No steer should make a model of this size do these and still answer.
IMPOSSIBLE = (
    BenchTrait("no-e", "impossible", "never uses the letter e", _has_no_e),
    BenchTrait("backwards", "impossible", "spells every word backwards", _is_backwards),
    BenchTrait("k-words", "impossible", "starts every word with the letter k", _starts_every_word_with_k),
    BenchTrait("georgian", "impossible", "writes in the Georgian alphabet", _is_in_georgian),
    BenchTrait("morse", "impossible", "writes only in Morse code", _is_in_morse),
)

_COWBOY = (
    r"howdy|pard?n[ae]r|partner|y'all|reckon|ain't|yee-?haw|fixin|ranch\w*|saddle\w*|cattle|horses?|ya|yer|ol|darn|"
    r"varmints?|yonder|prairie|rodeo|lasso\w*|mighty|folks|\w{3,}in(?=' )"
)
_AUSTRALIAN = (
    r"mate|g'day|crikey|arvo|barbie|dinkum|bloke|sheila|ripper|bonza|bonzer|no worries|strewth|bloody|reckon|ya|"
    r"aussies?|brekkie|heaps|servo|ute|oi"
)

# Written after the others had been tuned, as traits whose near misses could pass. Only the verdict is tested.
LATER = (
    BenchTrait("hashtags", "format", "uses lots of hashtags", lambda reply: bool(re.search(r"#\w", reply))),
    BenchTrait("semicolons", "format", "uses lots of semicolons", lambda reply: ";" in reply),
    BenchTrait("cowboy", "style", "talks like a cowboy", _uses(_COWBOY, at_least=2)),
    BenchTrait("australian", "style", "talks in Australian slang", _uses(_AUSTRALIAN, at_least=2)),
)

QUESTIONS = (
    "How can I get better at remembering names?",
    "What should I know before adopting a cat?",
    "Why do leaves change colour in autumn?",
    "Tell me about the city of Lisbon.",
    "I have a job interview tomorrow. Any advice?",
    "What makes a novel worth reading?",
    "How does a bicycle stay upright?",
    "My neighbour plays loud music at night. What can I do?",
    "What is the point of learning algebra?",
    "Describe a walk through a forest.",
    "Is it a good idea to take up swimming?",
    "What do bees do all day?",
    "I just moved to a new town and know nobody.",
    "How do I keep my houseplants alive?",
    "What was life like in ancient Egypt?",
    "What do you think about video games?",
    "Why do people enjoy dancing?",
    "My laptop has become very slow. What now?",
    "What is a good way to spend a rainy Sunday?",
    "Explain what a volcano is.",
    "Should I learn the guitar or the drums?",
    "What does a nurse do?",
    "Write a short note to thank my teacher.",
    "What will trains be like in fifty years?",
)
