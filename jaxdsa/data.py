"""From files to packed rows of tokens, as `jaxdsa train` reads them, for a loop of your own."""

from jaxdsa._src.data.checkpoint_tokenizer import load_tokenizer
from jaxdsa._src.data.dataset import Cursor, Dataset
from jaxdsa._src.data.documents import Document
from jaxdsa._src.data.prepare import prepare_data
from jaxdsa._src.data.rows import Row, row_capacity
from jaxdsa._src.data.tokenizer import ByteTokenizer, Tokenizer

__all__ = [
    "ByteTokenizer",
    "Cursor",
    "Dataset",
    "Document",
    "Row",
    "Tokenizer",
    "load_tokenizer",
    "prepare_data",
    "row_capacity",
]
