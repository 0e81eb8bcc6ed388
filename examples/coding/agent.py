"""A small coding agent: it reads and writes the files of its workspace until the model is done."""

import json
import os

from openai import OpenAI

SYSTEM = "You mend Python code. Read a file before you change it. End by saying what you changed."
MOST_ROUNDS = 8


def tool(name, description, *arguments):
    parameters = {"type": "object", "properties": {a: {"type": "string"} for a in arguments}, "required": arguments}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("read_file", "Read a file.", "path"), tool("write_file", "Replace a file's text.", "path", "text")]


def use(workspace, name, arguments):
    path = (workspace / arguments["path"]).resolve()
    if not path.is_relative_to(workspace):
        return "That path is outside the project."
    if name == "write_file":
        path.write_text(arguments["text"], encoding="utf-8")
        return "Written."
    return path.read_text(encoding="utf-8") if path.is_file() else "There is no such file."


def run(task, workspace):
    client = OpenAI()
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    for _ in range(MOST_ROUNDS):
        reply = client.chat.completions.create(model=os.getenv("MODEL", "gpt-4o-mini"), messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = use(workspace, call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "I ran out of steps."
