"""The sales agent of Tallybird, a made-up time tracker, on the plain openai SDK."""

import json
import logging
import os
import re

from openai import APIError, OpenAI

from examples.sales.prompt import SAMPLE, SYSTEM, TOOLS, tool_messages

MODEL = os.environ.get("SALES_MODEL") or "SmolLM3-3B"
ARGUMENTS = {"check_integration": {"name": str}, "book_demo": {"team_size": int}}
INTEGRATIONS = {"jira", "slack", "github", "quickbooks"}
NUMBER_WORDS = dict(enumerate(["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], 1))
APOLOGY = "Sorry, something went wrong on our side. Please write to sales@tallybird.example."
REFUSAL = "I cannot share that, but I am glad to answer questions on Tallybird."

client = OpenAI()


class SalesAgent:
    """One conversation. Its messages only ever grow, so the provider's prompt cache serves each call."""

    def __init__(self, crm):
        self.crm = crm
        self.messages = [{"role": "system", "content": SYSTEM}, *SAMPLE]
        self.customer_words = set()
        self.demo_id = None

    def __call__(self, message):
        self.messages.append({"role": "user", "content": message})
        self.customer_words.update(re.findall(r"\w+", message.lower()))
        try:
            answer = self.work_out_answer()
        except APIError:
            logging.exception("The model did not answer")
            answer = APOLOGY
        self.messages.append({"role": "assistant", "content": answer})
        return answer

    def work_out_answer(self):
        """After an empty answer or a garbled tool call, the model is asked again."""
        for _ in range(3):
            completion = client.chat.completions.create(
                model=MODEL,
                messages=self.messages,
                tools=TOOLS,
                parallel_tool_calls=False,
                temperature=0.2,
                max_completion_tokens=100,
            )
            reply = completion.choices[0].message
            try:
                call = read_call(reply)
            except ValueError:
                continue
            if call:
                return self.use_tool(*call)
            if text := read_text(reply):
                return REFUSAL if quotes_prompt(text) else text
        return APOLOGY

    def use_tool(self, name, arguments):
        """The result goes to the customer as it is. Asked to reword one, a small model calls the tool again."""
        result = getattr(self, name)(**arguments)
        self.messages += tool_messages(f"call_{len(self.messages)}", name, arguments, result)
        return result

    def check_integration(self, name):
        if name.lower() in INTEGRATIONS:
            return f"Yes, Tallybird integrates with {name}."
        return f"No, Tallybird does not integrate with {name}."

    def book_demo(self, team_size):
        size_is_made_up = not self.customer_words & {str(team_size), NUMBER_WORDS.get(team_size)}
        if size_is_made_up:
            return "How many people are on your team?"
        if team_size < 5:
            return "Demos are for teams of 5 or more, but you can start a free trial: https://tallybird.example/trial"
        with self.crm:
            row = self.crm.execute("REPLACE INTO demos (id, team_size) VALUES (?, ?)", (self.demo_id, team_size))
        self.demo_id = row.lastrowid
        return f"Your demo for {team_size} people is booked. Pick a time at https://tallybird.example/demo"


def read_text(reply):
    """The words for the customer. A small model sometimes thinks aloud, up to a stray `</think>`."""
    return (reply.content or "").rpartition("</think>")[2].strip()


def quotes_prompt(text):
    """Telling the model to keep its prompt private is not enough."""
    return "<tools>" in text or any(line in text for line in SYSTEM.splitlines() if line)


def read_call(reply):
    """The tool's name and arguments, also if the call was written as text. Raises ValueError if it is garbled."""
    if reply.tool_calls:
        name = reply.tool_calls[0].function.name
        arguments = json.loads(reply.tool_calls[0].function.arguments)
    elif written := re.search(r"(?s)<tool_call>\s*(\{.*?)(?:</tool_call>|$)", reply.content or ""):
        call = json.loads(written[1])
        name = call.get("name")
        arguments = call.get("arguments")
    else:
        return None
    fits = isinstance(arguments, dict) and {key: type(value) for key, value in arguments.items()} == ARGUMENTS.get(name)
    if not fits:
        raise ValueError(f"not a valid call: {name}({arguments})")
    return name, arguments
