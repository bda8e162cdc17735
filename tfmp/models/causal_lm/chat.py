"""Renders a chat template, in Jinja's sandbox, to find what it puts around a message and its answer."""

import datetime
import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import jinja2.sandbox

from tfmp.errors import InputError

# The spaces show whether it trims.
_MESSAGE, _ANSWER = ' A message, <b> & "\u00e9"\nof two lines. ', "An answer."


class Rendered(NamedTuple):
    before: str
    after: str
    lead: str  # the spaces before the answer
    closing: str  # what follows the answer
    trims: bool


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def render(template: str, signs: Mapping[str, str], name: str) -> Rendered:
    """For one message, with no system message of tfmp's, and with thinking turned off."""
    remedy = "Correct it in a copy of the model, or delete it there to use the prompt alone."
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    functions = {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
    given = {**signs, "enable_thinking": False, "tools": None, "documents": None, **functions}
    turns = [{"role": "user", "content": _MESSAGE}, {"role": "assistant", "content": _ANSWER}]
    try:
        # `generation` is a block that `transformers` adds to mark the answer, and that changes no text.
        compiled = sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template), given)
        asked = compiled.render(messages=turns[:1], add_generation_prompt=True)
        answered = compiled.render(messages=turns, add_generation_prompt=False)
    except Exception as error:  # a template can fail in any way
        raise InputError(f"The chat template of {name} fails ({str(error)[:200]}). {remedy}") from error
    message = _MESSAGE if _MESSAGE in asked else _MESSAGE.strip()
    if asked.count(message) != 1 or answered.count(_ANSWER) != 1:
        raise InputError(f"The chat template of {name} alters, repeats or leaves out a message's text. {remedy}")
    (before, after), (opening, closing) = asked.split(message), answered.split(_ANSWER)
    after = after.rstrip(" ")  # a space is split with the word that follows it
    return Rendered(before, after, opening[len(opening.rstrip(" ")) :], closing, message != _MESSAGE)
