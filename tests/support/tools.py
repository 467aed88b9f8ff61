"""A model that calls tools in each style, on the small tokenizer, and calls as it writes them."""

import json

from tokenizers import AddedToken, Tokenizer

from strata.text.model import text_model_from_folder
from tests.support.text import write_text_files

WRITE_CALL = {
    "tagged": (
        "<tool_call>\n<function={{ call.name }}>\n{% for key, value in call.arguments|items %}"
        "<parameter={{ key }}>\n{{ value if value is string else value|tojson }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "json": "<tool_call>\n{{ call|tojson }}\n</tool_call>",
}
TEMPLATE = """\
{% if reasoning_effort|default('low') not in ('low', 'medium', 'xhigh') %}
{{ raise_exception('Unknown effort.') }}{% endif %}
{{ reasoning_effort }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('System goes first.') }}
{% endif %}
<|im_start|>{{ message.role }}
{{ message.reasoning_content }}{{ message.content }}
{%- for call in message.tool_calls|map(attribute='function') %}CALL{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
<think>
{% if not enable_thinking %}

</think>

{% endif %}
"""
LIST_TEMPLATE = "{# <|tool_call|> #}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
EDIT = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "id": {"type": "string"},
        "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "opts": {"$ref": "#/$defs/options"},
        "count": {"type": "integer"},
        "note": {"type": ["string", "null"]},
    },
    "required": ["text"],
    "$defs": {"options": {"type": "object", "properties": {"deep": {"type": "boolean"}}}},
}


def tool_model(folder, style):
    write_text_files(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<tool_call>"), AddedToken("</tool_call>")])
    tokenizer.add_special_tokens(["<|tool_call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    source = LIST_TEMPLATE if style == "list" else TEMPLATE.replace("CALL", WRITE_CALL[style])
    (folder / "chat_template.jinja").write_text(source)
    return text_model_from_folder(folder)


def spell(*calls, style="tagged"):
    """Each call is a name and its arguments."""
    objects = [
        json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        for name, arguments in calls
    ]
    if style == "list":
        return f"<|tool_call|>[{', '.join(objects)}]"
    bodies = objects if style == "json" else [_tagged(*call) for call in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _tagged(name, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<function={name}>\n{parameters}</function>"
