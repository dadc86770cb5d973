"""The suite's own prompts, as text or, for a model without a tokenizer, as seeded ids."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from jinja2 import TemplateError

from enginesmith.engine.runtime import Message, Request
from enginesmith.model.tokens import Tokens

# Open-ended on purpose: a small fault only shows where two tokens are nearly tied.
PLAIN = ("Once upon a time, in a town by the sea,", "Three things to know about volcanoes:")
CHAT = (
    "Why is the sky blue?",
    "Give me some advice for a first trip abroad.",
    "Write a short poem about winter.",
)
NON_ASCII = ("Grüße aus Köln! Ça va? 東京, Привет 🙂 Today we", "¿Qué significa «mañana»?")
STORY = "Chapter 1. The lighthouse keeper had not seen a ship in"
# A tuned adapter is brief and sure of itself in a chat. Text to continue gives it near-ties.
OPENINGS = (
    "The committee met on Tuesday to discuss",
    "She opened the letter and read:",
    "# A script that renames photos by date\nimport",
    "Review: I bought this kettle last month, and",
    "Historians still disagree about why",
    "To repair a flat tyre, first",
    "Le matin, au marché du village,",
    "Shares fell sharply on Monday after",
)
# Model-written text of several kinds, on which a quantized model's predictions are compared.
PASSAGES = (
    "The river had been rising for three days when the council finally agreed to open the old "
    "sluice. Nobody alive had seen it work. The engineer, a quiet woman from the coast, spent the "
    "night greasing its gears by the light of a car's headlamps, and at dawn she asked six "
    "volunteers to lean on the wheel. It groaned, held, and then turned so easily that two of "
    "them fell over. By noon the water in the high street had dropped below the doorsteps.",
    "A vaccine works by showing the immune system a harmless piece of a germ. White blood cells "
    "learn its shape and make antibodies that fit it, and some of those cells stay in the body "
    "for years. If the real germ arrives later, the response takes hours instead of weeks. That "
    "is why a second dose often matters: it tells the body that the threat is worth remembering.",
    "def moving_average(values, window):\n    if window < 1:\n        raise ValueError('window "
    "must be positive')\n    total, result = 0.0, []\n    for index, value in enumerate(values):"
    "\n        total += value\n        if index >= window:\n            total -= values[index - "
    "window]\n        result.append(total / min(index + 1, window))\n    return result",
    "Question: A train leaves at 9:40 and covers 210 km at 84 km an hour. When does it arrive?\n"
    "Answer: The journey takes 210 / 84 = 2.5 hours, which is 2 hours and 30 minutes. Adding that "
    "to 9:40 gives 12:10, so the train arrives at ten past twelve.",
    "Le marché ouvre à sept heures, mais les meilleurs fromages sont vendus bien avant midi. Wer "
    "später kommt, findet nur noch Kartoffeln und Äpfel. Por eso mi abuela siempre sale de casa "
    "antes del amanecer.",
)
SEEDED_LENGTHS = (3, 5, 8, 11, 14, 17, 24)
SEEDED_OPENING_LENGTHS = (4, 6, 7, 9, 10, 12, 13, 15)

_DATE = re.compile(r"\d{1,2} [A-Z][a-z]+ \d{4}|\d{4}-\d\d-\d\d")
_WHO = ("baker", "pilot", "heron", "tailor", "doctor", "fox", "painter", "miner")
_WHERE = ("Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quebec", "Porto", "Delhi")
_WHAT = ("lanterns", "maps", "apples", "clocks", "letters", "boats", "coins", "drums")


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and its text where a client could send that instead."""

    ids: tuple[int, ...]
    text: str | None = None
    """Set only if the tokenizer turns it into exactly `ids`."""
    messages: tuple[Message, ...] = ()
    """Set only if the chat template turns them into `ids`."""


class PromptWriter:
    """Writes prompts for one model, none longer than `longest`."""

    def __init__(self, tokens: Tokens, vocab_size: int, longest: int) -> None:
        self._tokens = tokens
        self._tokenizer = tokens.tokenizer
        self._vocab_size = vocab_size
        self._longest = longest

    def whole(self, text: str) -> Prompt:
        """Read text as a client's is read: with BOS if the tokenizer adds one, but never two."""
        if self._tokens.adds_bos and (bos := self._tokenizer.bos_token):
            rest = text.removeprefix(bos)
            if not rest or rest.startswith(bos):
                # Servers drop a doubled BOS, so only ids can say this.
                ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
                return Prompt(tuple(ids))
            text = rest
        return Prompt(tuple(self._tokenizer.encode(text, verbose=False)), text)

    def plain(self, text: str, length: int | None = None) -> Prompt:
        """Read text, and cut it to `length` tokens or to the longest prompt."""
        prompt, length = self.whole(text), length or self._longest
        if len(prompt.ids) <= length:
            return prompt
        ids = prompt.ids[:length]
        shortened = self.whole(self._tokenizer.decode(ids))
        return shortened if shortened.ids == ids and shortened.text else Prompt(ids)

    def chat(self, text: str) -> Prompt | None:
        """Put a question in the model's chat template, if it has one that takes it."""
        if not self._tokenizer.chat_template:
            return None
        question = Message(role="user", content=text)
        try:
            rendered = self._tokenizer.apply_chat_template(
                [question.model_dump()], tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, ValueError, TypeError):
            return None
        if not rendered:
            return None
        # As in transformers, a chat has only the special tokens that its template writes.
        ids = tuple(self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
        if not 0 < len(ids) <= self._longest:
            return self.plain(rendered)
        typed = self.whole(rendered)
        return Prompt(ids, typed.text if typed.ids == ids else None, (question,))

    def seeded(self, length: int) -> Prompt:
        """Draw a prompt of ordinary token ids, always the same for one length."""
        special = {*self._tokens.end_ids, self._tokens.pad_id, self._tokens.bos_id}
        ordinary = [id_ for id_ in range(self._vocab_size) if id_ not in special]
        ids = random.Random(length).choices(ordinary, k=length)
        return Prompt((*self._start(), *ids)[:length])

    def short_seeded(self, lengths: tuple[int, ...] = SEEDED_LENGTHS) -> list[Prompt]:
        """Draw one prompt of each length that fits."""
        fitting = dict.fromkeys(min(length, self._longest) for length in lengths)
        return [self.seeded(length) for length in fitting]

    def openings(self) -> list[Prompt]:
        """Return the texts to continue that an adapter is tried on."""
        if self._tokenizer is None:
            return self.short_seeded(SEEDED_OPENING_LENGTHS)
        return [self.plain(text) for text in OPENINGS]

    def passages(self) -> list[Prompt]:
        """Return the texts on which a quantized model is compared with the original."""
        if self._tokenizer is None:
            return self.short_seeded((96, 128, 160))
        return [self.plain(text) for text in PASSAGES]

    def long(self, length: int) -> Prompt:
        """Write a prompt of `length` tokens that does not repeat itself."""
        if self._tokenizer is None:
            return self.seeded(length)
        # No sentence is shorter than 8 tokens.
        return self.plain(" ".join(islice(_records(), length // 8 + 1)), length)

    def leading_to(self, end_id: int) -> Prompt:
        """Write a pattern that a trained model goes on with `end_id`, even a rare one."""
        if self._tokenizer is None:
            words = self.seeded(4).ids[-3:]
        else:
            words = tuple(self._tokenizer.encode("Yes, done.", add_special_tokens=False))
        start = self._start()
        pattern = (*words, end_id) * 4 + words[:-1]
        return Prompt(start + pattern[max(0, len(start) + len(pattern) - self._longest) :])

    def _start(self) -> tuple[int, ...]:
        bos_id = self._tokens.bos_id
        starts = self._tokens.adds_bos or self._tokenizer is None
        return (bos_id,) if starts and bos_id is not None and bos_id < self._vocab_size else ()


def differs_by_date(request: Request, used: tuple[int, ...], tokens: Tokens) -> bool:
    """Tell whether a chat was read as asked, but for the day's date that its template writes."""
    if not request.messages or used in ((), request.prompt_ids) or min(used) < 0:
        return False
    texts = [tokens.tokenizer.decode(ids) for ids in (used, request.prompt_ids)]
    return bool(texts[0] != texts[1] and _DATE.sub("", texts[0]) == _DATE.sub("", texts[1]))


def _records() -> Iterator[str]:
    chance = random.Random(0)
    for number in count(1):
        who, where, what = (chance.choice(words) for words in (_WHO, _WHERE, _WHAT))
        yield f"Note {number}: the {who} in {where} keeps {chance.randrange(2, 99)} {what}."
