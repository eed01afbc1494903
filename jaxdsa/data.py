"""From files to packed rows of tokens, as `jaxdsa train` reads them, for a loop of your own."""

from jaxdsa._src.data.checkpoint_tokenizer import load_tokenizer
from jaxdsa._src.data.dataset import Cursor, Dataset
from jaxdsa._src.data.documents import Document
from jaxdsa._src.data.examples import Chat, PromptCompletion, Text
from jaxdsa._src.data.prepare import prepare_data
from jaxdsa._src.data.rows import Row, row_capacity
from jaxdsa._src.data.tokenizer import ByteTokenizer, Prompt, Tokenizer

__all__ = [
    "ByteTokenizer",
    "Chat",
    "Cursor",
    "Dataset",
    "Document",
    "Prompt",
    "PromptCompletion",
    "Row",
    "Text",
    "Tokenizer",
    "load_tokenizer",
    "prepare_data",
    "row_capacity",
]
