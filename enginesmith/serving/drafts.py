"""Whether one model can draft for another."""

from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.files import read_json

_MAX_TOKENIZER_BYTES = 256 << 20
_FIX = "Choose a draft from the model's own family."


def check_vocabularies(model_dir: Path, draft_dir: Path) -> None:
    """Drafts are exchanged as token ids, so each id must mean the same to both models."""
    size, draft_size = (
        read_json(folder / "config.json").get("vocab_size") for folder in (model_dir, draft_dir)
    )
    tokens, draft_tokens = _vocabulary(model_dir), _vocabulary(draft_dir)
    if size != draft_size:
        padded = (
            f"Only their padding differs: save the draft after resize_token_embeddings({size})."
        )
        raise InputError(
            f"The draft's vocabulary has {draft_size} tokens and the model's has {size}. "
            + (padded if tokens and tokens == draft_tokens else _FIX)
        )
    differing = sorted(i for i in tokens.keys() & draft_tokens if tokens[i] != draft_tokens[i])
    if differing:
        first = differing[0]
        raise InputError(
            f"The draft's vocabulary differs from the model's in {len(differing)} tokens: id "
            f"{first} is {draft_tokens[first]!r} to the draft and {tokens[first]!r} to the model. "
            + _FIX
        )


def _vocabulary(folder: Path) -> dict[int, str]:
    """Each id's token; empty for a model without a tokenizer."""
    try:
        if (path := folder / "tokenizer.json").exists():
            tokenizer = read_json(path, _MAX_TOKENIZER_BYTES)
            vocabulary = tokenizer["model"]["vocab"]
            if isinstance(vocabulary, list):  # Unigram lists [token, score] in id order
                vocabulary = {entry[0]: id_ for id_, entry in enumerate(vocabulary)}
            added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", [])}
            return {id_: token for token, id_ in vocabulary.items()} | added
        if (path := folder / "vocab.json").exists():
            return {id_: token for token, id_ in read_json(path, _MAX_TOKENIZER_BYTES).items()}
        if (path := folder / "tokenizer.model").exists():
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(model_file=str(path))
            return {id_: pieces.id_to_piece(id_) for id_ in range(len(pieces))}
    except (KeyError, TypeError, AttributeError, RuntimeError, OSError) as error:
        raise InputError(f"{path} holds no readable vocabulary ({error!r}). Replace it.") from None
    return {}
