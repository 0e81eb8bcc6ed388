// A streaming agent with one tool. aes sets OPENAI_BASE_URL, which the SDK reads by itself.
import { readFileSync } from "node:fs";
import OpenAI from "openai";

const ORDERS = { A17: "shipped", B42: "being packed" };

const historyFile = process.env.AES_HISTORY_FILE;
const history = historyFile ? JSON.parse(readFileSync(historyFile, "utf8")) : [];

const runner = new OpenAI().chat.completions.runTools({
  model: process.env.MODEL ?? "gpt-4o-mini",
  stream: true,
  messages: [
    { role: "system", content: "You tell customers where their orders are. Be brief." },
    ...history,
    { role: "user", content: readFileSync(0, "utf8") },
  ],
  tools: [
    {
      type: "function",
      function: {
        name: "order_status",
        description: "The status of an order, given its number.",
        parameters: { type: "object", properties: { order: { type: "string" } }, required: ["order"] },
        parse: JSON.parse,
        function: ({ order }) => ORDERS[order] ?? "unknown",
      },
    },
  ],
});

console.log(await runner.finalContent());
