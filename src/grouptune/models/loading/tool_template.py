"""Adds tool calling, in the format of Hermes and Qwen, to a chat template that lacks it.

The addition is plain Jinja, so the saved model reads tools in the same way wherever it is loaded.
"""

from grouptune.core.errors import InputError

WITH_TOOLS = "with-tools"  # as a value of model.chat_template

# It rewrites `messages` as plain ones for the template that follows, and leaves a chat without tools as it is. The
# schemas start the user's first message, because not every template has a system role. The results' images come
# before their texts.
PRELUDE = r"""
{%- set plain = namespace(messages=[], head='', tail='', results=[], pictures=[], tools=tools) -%}
{%- for message in messages -%}
    {%- set plain.head = '' -%}
    {%- set plain.tail = '' -%}
    {%- set is_text = message['content'] is string or not message['content'] -%}
    {%- if plain.tools and message['role'] == 'user' -%}
        {%- set plain.head = 'You can call these functions:\n<tools>\n' -%}
        {%- for tool in plain.tools -%}
            {%- set plain.head = plain.head + (tool | tojson) + '\n' -%}
        {%- endfor -%}
        {%- set plain.head = plain.head + '</tools>\nTo call one, write:\n<tool_call>\n' -%}
        {%- set plain.head = plain.head + '{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>\n\n' -%}
        {%- set plain.tools = none -%}
    {%- endif -%}
    {%- for call in message['tool_calls'] or [] -%}
        {%- set function = call['function'] or call -%}
        {%- set arguments = function['arguments'] or {} -%}
        {%- set has_text = message['content'] if is_text else message['content'][0]['text'] -%}
        {%- set plain.tail = plain.tail + ('\n' if has_text or not loop.first else '') + '<tool_call>\n' -%}
        {%- set plain.tail = plain.tail + '{"name": ' + (function['name'] | tojson) + ', "arguments": ' -%}
        {%- set plain.tail = plain.tail + (arguments if arguments is string else arguments | tojson) -%}
        {%- set plain.tail = plain.tail + '}\n</tool_call>' -%}
    {%- endfor -%}
    {%- if message['role'] == 'tool' -%}
        {%- set result = message['content'] or '' -%}
        {%- set plain.pictures = plain.pictures + ([] if is_text else result | rejectattr('text', 'defined') | list) -%}
        {%- set result = result if is_text else result | map(attribute='text') | join -%}
        {%- set plain.results = plain.results + ['<tool_response>\n' + result + '\n</tool_response>'] -%}
        {%- if loop.last or messages[loop.index0 + 1]['role'] != 'tool' -%}
            {%- set joined = plain.results | join('\n') -%}
            {%- set parts = plain.pictures + [{'type': 'text', 'text': joined}] -%}
            {%- set content = joined if is_text and not plain.pictures else parts -%}
            {%- set plain.messages = plain.messages + [{'role': 'user', 'content': content}] -%}
            {%- set plain.results = [] -%}
            {%- set plain.pictures = [] -%}
        {%- endif -%}
    {%- elif not plain.head and not plain.tail -%}
        {%- set plain.messages = plain.messages + [message] -%}
    {%- elif is_text -%}
        {%- set content = plain.head + (message['content'] or '') + plain.tail -%}
        {%- set plain.messages = plain.messages + [{'role': message['role'], 'content': content}] -%}
    {%- else -%}
        {%- set added = [{'type': 'text', 'text': plain.head + plain.tail}] -%}
        {%- set content = added + message['content'] if plain.head else message['content'] + added -%}
        {%- set plain.messages = plain.messages + [{'role': message['role'], 'content': content}] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- set tools = none -%}
{{- '' }}""".lstrip()


def with_tools(template: str | dict[str, str] | None) -> str:
    """Return a chat template extended so that it also shows tools, tool calls and their results."""
    if not (own := template.get("default") if isinstance(template, dict) else template):
        raise InputError(f'model.chat_template = "{WITH_TOOLS}" adds to the model\'s chat template, and it has none')
    return own if PRELUDE in own else PRELUDE + own
