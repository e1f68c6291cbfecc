"""Reads chats, and writes them out with the model's chat template."""

import json
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quantkit.data.files.lines import read_lines
from quantkit.data.files.model_folder import ModelFolder
from quantkit.data.item import fold
from quantkit.errors import DataError

Chat = Mapping[str, Any]  # the template's `messages`, and its `tools` or None
_KEYS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TODAY = date(2025, 1, 1)  # templates may print the date, and results must not depend on the clock
_MOST_CHARACTERS = 2**24


def has_chats(columns: Iterable[str]) -> bool:
    names = set(map(fold, columns))
    return names >= {"prompt", "completion"} or not names.isdisjoint(_KEYS)


def chat_in(record: object, origin: str) -> Chat | None:
    """A list of messages, a record that has one, or a record of a prompt and its completion."""
    fields = {fold(str(key)): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    turns = next((fields[key] for key in _KEYS if isinstance(fields.get(key), list)), record)
    prompt, completion = fields.get("prompt"), fields.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    elif isinstance(prompt, list) and isinstance(completion, list):
        turns = prompt + completion
    elif turns is record and not (isinstance(turns, list | tuple) and turns and isinstance(turns[0], Mapping)):
        return None
    assert isinstance(turns, list | tuple)
    return {"messages": [_message(turn, origin) for turn in turns], "tools": fields.get("tools")}


def _message(turn: object, origin: str) -> dict[str, Any]:
    given = {fold(str(key)): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    message = {key: value for key, value in given.items() if value is not None}  # as Arrow fills a missing key
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if content is None and "tool_calls" in message:
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise DataError(
            f'{origin} has a message without a role or a text. Write each as {{"role": "user", "content": "Hello"}}.'
        )
    return {**message, "role": _SHAREGPT_ROLES.get(fold(role), fold(role)), "content": content}


class ChatTemplate:
    """It runs in Jinja's sandbox, with the names and the treatment of white space that transformers gives it."""

    def __init__(self, folder: ModelFolder, config: Mapping[str, Any], origin: str) -> None:
        """`config` is the tokenizer's, and `origin` that of the first chat."""
        file = folder.find("chat_template.jinja")
        source = "".join(read_lines(file)) if file else config.get("chat_template")
        source = source or folder.config("chat_template.json").get("chat_template")
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next(named, {}).get("template")
        if not (source and isinstance(source, str)):
            raise DataError(
                f"{origin} is a chat, and the model has no chat template. Put its chat_template.jinja beside it, "
                "or give plain text: a .txt file, or a text's column with `column=`."
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        names = {key: token_text(value) for key, value in config.items() if key.endswith("_token")}
        names |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, "add_generation_prompt": False}
        try:
            self._template = sandbox.from_string(source, names)
        except (TemplateError, RecursionError) as error:
            raise DataError(f"The model's chat template is damaged ({error}). Put its own there again.") from error

    def render(self, chat: Chat, origin: str) -> str:
        """With the special tokens that the model expects, so the tokenizer must add none."""
        parts, size = [], 0
        try:
            # A chat that ends with a question is served with the start of the answer.
            is_open = chat["messages"][-1]["role"] == "user"
            for part in self._template.generate(chat, add_generation_prompt=is_open):
                parts.append(part)
                size += len(part)
                if size > _MOST_CHARACTERS:
                    break
        except Exception as error:  # a template may raise any
            raise DataError(f"The model's chat template fails on {origin}: {error}. Mend or drop that chat.") from error
        return "".join(parts)


def token_text(token: Any) -> Any:
    """The side files give a special token as a string, or as a record of one."""
    return token.get("content") if isinstance(token, dict) else token


class _Generation(Extension):
    """A tag that marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own attribute

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
