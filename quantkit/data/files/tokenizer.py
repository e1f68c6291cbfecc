"""Loads a tokenizer.json, and pads and cuts as it says, or else as the files beside it say."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.data.files.chats import token_text
from quantkit.data.files.model_folder import MAX_BYTES, OLDER_VOCABULARIES, ModelFolder
from quantkit.data.files.pretrained import failing_as, load_pretrained
from quantkit.errors import DataError, QuantkitError, missing_extra

DEFAULT_LENGTH = 256
MOST_DEFAULT_LENGTH = 512  # of what a model's folder allows: attention's cost grows with the square
SIDE_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the last wins
PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>", "<|endoftext|>")
_MAX_CHARACTERS_PER_TOKEN = 100
_MAX_LENGTH = 2**24


def tokenizer_files(name: str) -> list[Path]:
    """The tokenizer.json, and the side files that exist."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    return [file, *filter(Path.is_file, (file.parent / side for side in SIDE_FILES))]


class Source(NamedTuple):
    file: Path
    description: dict[str, Any]  # what a tokenizer.json holds
    config: dict[str, Any]  # what its side files hold
    longest: int | None = None  # the tokens that the model is served with, where its folder says
    lowers: bool = False  # sentence-transformers turns texts into small letters first


class Tokens(NamedTuple):
    ids: Sequence[int]
    attention_mask: Sequence[int]
    type_ids: Sequence[int]


def tokenizer_source(data: str, name: str | None, folder: ModelFolder) -> Source:
    """The one that the user names, or else the folder's."""
    if name:
        file, *sides = tokenizer_files(name)
        return Source(file, _read(file), _merged(sides))
    if not folder.has_tokenizer:
        raise DataError(f"{data} is text, and the model takes token ids. Give its tokenizer.json with `tokenizer=`.")
    source = _source_in(folder)
    sentences = folder.config("sentence_bert_config.json")
    stated = [source.config.get("model_max_length"), folder.positions()]
    stated = [sentences["max_seq_length"]] if sentences.get("max_seq_length") else stated
    longest = min((value for value in stated if isinstance(value, int) and value > 0), default=_MAX_LENGTH)
    return source._replace(longest=longest, lowers=sentences.get("do_lower_case") is True)


def token_decoder(folder: Path | None) -> Callable[[Sequence[int]], str] | None:
    """Turns token ids into their text, without special tokens. None if the folder has no tokenizer that opens."""
    side_files = ModelFolder(folder)
    try:
        return WholeTokenizer(_source_in(side_files)).words if side_files.has_tokenizer else None
    except QuantkitError:
        return None


def _source_in(folder: ModelFolder) -> Source:
    file = folder.find("tokenizer.json", *OLDER_VOCABULARIES)
    assert file
    if file.name in OLDER_VOCABULARIES:
        with failing_as(file):
            converted = load_pretrained("AutoTokenizer", file)
            description, named = json.loads(converted.backend_tokenizer.to_str()), converted.special_tokens_map
    else:
        description, named = _read(file), {}
    config = {**named, **_merged([side for side in map(folder.find, SIDE_FILES) if side])}
    # The file's padding and truncation are those of the last call before it was saved. transformers sets its own.
    return Source(file, {**description, "padding": None, "truncation": None}, config)


def _merged(sides: Sequence[Path]) -> dict[str, Any]:
    return {key: value for side in sides for key, value in _read(side).items() if value is not None}


def _native(file: Path, description: Mapping[str, Any]) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise missing_extra("text", "Reading text") from error
    try:
        # Releases 0 and 1 of the library share the file format, but not the calls that set padding and truncation.
        native = tokenizers.Tokenizer.from_str(json.dumps(description))
        return native.compile() if hasattr(native, "compile") else native
    except Exception as error:  # the library raises no narrower type
        raise _not_a_tokenizer(file, error) from error


class _Opened:
    def __init__(self, source: Source, native: Any) -> None:
        self.file, self.config, self.native = source.file, source.config, native

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        """Empty for ids that it does not know."""
        try:
            return str(self.native.decode(list(map(int, ids)), skip_special_tokens=skip_special))
        except Exception:  # the library raises no narrower type
            return ""

    def _encode(self, text: tuple[str, ...], *, add_special: bool) -> Any:
        try:
            return self.native.encode_batch([text if len(text) > 1 else text[0]], add_special_tokens=add_special)[0]
        except Exception as error:  # the library raises no narrower type
            raise DataError(f"The tokenizer {self.file} failed on {text[0][:40]!r}: {error}.") from error


class WholeTokenizer(_Opened):
    """It adds no token, and cuts none off."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, _native(source.file, {**source.description, "padding": None, "truncation": None}))

    def encode(self, text: str) -> Sequence[int]:
        return list(self._encode((text,), add_special=False).ids)

    def words(self, ids: Sequence[int]) -> str:
        return self.decode(ids, skip_special=True)

    def start(self) -> Sequence[int]:
        """The tokens that it would put before a text."""
        states, bos = self.config.get("add_bos_token"), token_text(self.config.get("bos_token"))
        if states and isinstance(bos, str):  # some tokenizer.json files leave it to this key
            return self.encode(bos)[-1:]
        bare, served = self.encode("a"), list(self._encode(("a",), add_special=True).ids)
        return served[: served.index(bare[0])] if bare and bare[0] in served else []


class Tokenizer(_Opened):
    def __init__(
        self, source: Source, stated: int | None, asked: int | None, cut_by: WholeTokenizer | None = None
    ) -> None:
        """The length that the model has `stated` wins, then the one that the user has `asked` for, then the file's.

        One for windows that are `cut_by` another only pads and decodes, so it need not be built again.
        """
        self.file, description = source.file, dict(source.description)
        self._lowers, self._stated = source.lowers, stated
        served = source.longest and min(source.longest, MOST_DEFAULT_LENGTH)
        try:
            self._set_truncation(description, source.config, stated or asked or served)
            self._set_padding(description, source.config, stated)
            self._pad_id = int((description["padding"] or {}).get("pad_id", 0))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise _not_a_tokenizer(self.file, error) from error
        self.is_default_length |= not (stated or asked) and served != source.longest
        super().__init__(source, cut_by.native if cut_by else _native(self.file, description))

    def encode(self, text: tuple[str, ...]) -> Any:
        most = self.length * _MAX_CHARACTERS_PER_TOKEN
        cut = (part[-most:] if self._keeps_end else part[:most] for part in text)
        return self._encode(tuple(part.lower() if self._lowers else part for part in cut), add_special=True)

    def padded(self, ids: Sequence[int]) -> Tokens:
        """Of a window of running text. Padding at its end acts on no token of a causal model."""
        spare = (self._stated or len(ids)) - len(ids)
        return Tokens([*ids, *[self._pad_id] * spare], [1] * len(ids) + [0] * spare, [0] * (len(ids) + spare))

    def _set_truncation(self, description: dict[str, Any], config: Mapping[str, Any], length: int | None) -> None:
        side = str(config.get("truncation_side", "right")).capitalize()
        own = description.get("truncation") or {}
        length = length or own.get("max_length") or _fixed_length(description.get("padding") or {})
        self.is_default_length = not length
        self.length = int(length or min(DEFAULT_LENGTH, config.get("model_max_length", DEFAULT_LENGTH)))
        if self.length > _MAX_LENGTH:
            raise DataError(f"The tokenizer {self.file} asks for over {_MAX_LENGTH:,} tokens. Give `length=`.")
        truncation = {"direction": side, "strategy": "LongestFirst", **own, "max_length": self.length, "stride": 0}
        description["truncation"] = truncation
        self._keeps_end = truncation["direction"] == "Left"

    def _set_padding(self, description: dict[str, Any], config: Mapping[str, Any], stated: int | None) -> None:
        padding = description.get("padding")
        self.knows_padding = True
        if padding is None and stated:
            ids = _token_ids(description)
            tokens = [token_text(config.get("pad_token")), *PAD_TOKENS]
            token = next((token for token in tokens if token in ids), "")
            self.knows_padding = bool(token)
            side = str(config.get("padding_side", "right")).capitalize()
            padding = {"direction": side, "pad_id": ids.get(token, 0), "pad_type_id": 0, "pad_token": token}
        if padding and (stated or (_fixed_length(padding) or 0) > self.length):
            padding = {**padding, "strategy": {"Fixed": self.length}, "pad_to_multiple_of": None}
        if padding and (padding.get("pad_to_multiple_of") or 0) > _MAX_LENGTH:
            raise ValueError("it pads without bounds")
        description["padding"] = padding


def _fixed_length(padding: Mapping[str, Any]) -> int | None:
    strategy = padding.get("strategy")
    return int(strategy["Fixed"]) if isinstance(strategy, dict) else None


def _token_ids(description: Mapping[str, Any]) -> dict[str, int]:
    vocabulary = description["model"]["vocab"]
    if not isinstance(vocabulary, dict):  # Unigram lists pieces with their scores
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in description.get("added_tokens") or ()}}


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise DataError(f"The tokenizer {file} does not exist, or is too large. Give the path of a tokenizer.json.")
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise _not_a_tokenizer(file, error) from error


def _not_a_tokenizer(file: Path, error: Exception) -> DataError:
    return DataError(f"{file} is damaged, or is not a tokenizer.json or its side file ({error}). Give the model's own.")
