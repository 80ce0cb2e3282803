"""How each family of models writes its reasoning and its tool calls.

`syntax` states each family as data. From that, `parser` reads a reply, `grammar` constrains one,
and `history` writes earlier ones back for the template. `chat_format` binds them to a model.
"""

from twinserve_gateway.formats.chat_format import ChatFormat, detect_format
from twinserve_gateway.formats.parser import CallDelta, Content, OutputParser, Piece, Reasoning

__all__ = [
    "CallDelta",
    "ChatFormat",
    "Content",
    "OutputParser",
    "Piece",
    "Reasoning",
    "detect_format",
]
