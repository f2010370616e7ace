// A tool loop through Vercel's AI SDK, on /v1/responses.
//
//   node ai_sdk.mjs BASE_URL     prints a JSON line for each step
import { createOpenAI } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const openai = createOpenAI({ baseURL: process.argv[2], apiKey: "none" });
const inputSchema = jsonSchema({ type: "object", properties: { path: { type: "string" } } });
const result = streamText({
  model: openai.responses("m"),
  prompt: "What is in the file?",
  tools: {
    read: tool({ inputSchema, execute: async () => "FILE-TEXT" }),
    apply_patch: openai.tools.applyPatch({
      execute: async ({ operation }) => ({ status: "completed", output: `Patched ${operation.path}` }),
    }),
  },
  providerOptions: { openai: { store: false } },
  stopWhen: stepCountIs(4),
  onError: ({ error }) => { console.error(error); process.exit(1); },
});
for (const { reasoningText, text, finishReason } of await result.steps) {
  console.log(JSON.stringify([reasoningText ?? "", text, finishReason]));
}
