"""A model's chat template, rendered in transformers' Jinja sandbox."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from twinserve_common.errors import StartupError

_GREETING = ({"role": "user", "content": "Hello"},)


class ChatTemplate:
    """Loads the renderer and compiles at its first use, which never comes in a worker."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` are the template's variables, such as bos_token."""
        self.source = source
        self._named_tokens = named_tokens

    @cached_property
    def _render(self) -> Callable[..., Any]:
        return _import_renderer()

    def tells_apart(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
        """Whether these two settings of its variables give different prompts."""
        try:
            return self.render(_GREETING, **first) != self.render(_GREETING, **second)
        except ValueError:
            return False

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The prompt for the assistant's next turn. Raises ValueError if the template refuses."""
        render = self._render
        try:
            (prompt,), _ = render(
                [list(messages)],
                chat_template=self.source,
                add_generation_prompt=True,
                **self._named_tokens,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the model's chat template refused them: {error}") from error
        return prompt


def _import_renderer() -> Callable[..., Any]:
    """This part of transformers loads no torch, but the package complains if there is none."""
    logger = logging.getLogger("transformers")

    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger.addFilter(only_errors)
    try:
        from transformers.utils.chat_template_utils import render_jinja_template
    finally:
        logger.removeFilter(only_errors)
    return render_jinja_template
